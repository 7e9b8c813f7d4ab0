//! The local control plane's keys and certificates.

use std::{fs, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use serde_json::{Value, json};

use crate::{Error, Explain, workspace::write_private};

/// Creates the files in `dir`, unless an earlier run did: tokens and kubeconfigs from then stay good.
pub fn ensure(dir: &Path) -> Result<(), Error> {
    if dir.join("service-accounts.pub").exists() {
        return Ok(());
    }
    let files = generate().explain("cannot make certificates")?;
    files
        .iter()
        .try_for_each(|(name, pem)| write_private(&dir.join(name), pem))
}

fn generate() -> Result<Vec<(String, String)>, rcgen::Error> {
    let mut files = Vec::new();
    // etcd has an authority of its own, or every certificate that the cluster signs would open it.
    let authorities = [
        (
            "ca",
            &[
                ("apiserver", None),
                ("kubelet", None),
                ("admin", Some("system:masters")),
            ][..],
        ),
        ("etcd-ca", &[("etcd", None)]),
    ];
    for (authority, holders) in authorities {
        let (mut params, key) = (named(authority, None)?, KeyPair::generate()?);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        files.push((format!("{authority}.crt"), params.self_signed(&key)?.pem()));
        files.push((format!("{authority}.key"), key.serialize_pem()));
        let issuer = Issuer::new(params, key);
        for (holder, group) in holders {
            let (mut params, key) = (named(holder, *group)?, KeyPair::generate()?);
            params.extended_key_usages = vec![
                ExtendedKeyUsagePurpose::ServerAuth,
                ExtendedKeyUsagePurpose::ClientAuth,
            ];
            params.use_authority_key_identifier_extension = true;
            files.push((
                format!("{holder}.crt"),
                params.signed_by(&key, &issuer)?.pem(),
            ));
            files.push((format!("{holder}.key"), key.serialize_pem()));
        }
    }
    let tokens = KeyPair::generate()?;
    files.push(("service-accounts.key".to_owned(), tokens.serialize_pem()));
    files.push(("service-accounts.pub".to_owned(), tokens.public_key_pem()));
    Ok(files)
}

fn named(name: &str, group: Option<&str>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(
        ["127.0.0.1", "localhost", "kubernetes.default.svc"].map(String::from),
    )?;
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, format!("farnode-dev-{name}"));
    group.into_iter().for_each(|group| {
        params
            .distinguished_name
            .push(DnType::OrganizationName, group)
    });
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

/// The administrator's kubeconfig, complete in itself.
pub fn kubeconfig(dir: &Path, server: &str) -> Result<Value, Error> {
    let data = |name| {
        fs::read(dir.join(name))
            .map(|pem| BASE64_STANDARD.encode(pem))
            .explain(format_args!("cannot read {name}"))
    };
    let name = "farnode-dev";
    Ok(json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority-data": data("ca.crt")?}}],
        "users": [{"name": name, "user": {"client-certificate-data": data("admin.crt")?, "client-key-data": data("admin.key")?}}],
    }))
}
