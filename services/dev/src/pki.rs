//! Makes the local control plane's keys and certificates, and the administrator's kubeconfig.

use std::{fs, net::Ipv4Addr, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use serde_json::{Value, json};

use crate::{
    error::{DevError, Explain},
    private_files::write_private,
    ranges::{HOME_SERVICES, REMOTE_SERVICES, nth},
};

/// The names in every certificate.
const NAMES: [&str; 3] = ["127.0.0.1", "localhost", "kubernetes.default.svc"];

/// The other names under which pods know the API server.
const SERVICE_NAMES: [&str; 3] = [
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc.cluster.local",
];

/// The last file that [`generate`] lists, so the others exist if it does.
const LAST_FILE: &str = "service-accounts.pub";

/// Files, each as its name and its PEM text.
type PemFiles = Vec<(String, String)>;

/// Creates the files in `dir`, unless an earlier run did, whose tokens and kubeconfigs stay good.
/// `node_address` is a further name of the kubelet API.
pub fn ensure(dir: &Path, node_address: Option<Ipv4Addr>) -> Result<(), DevError> {
    write_once(dir, LAST_FILE, generate)?;
    write_once(dir, "front-proxy.key", generate_front_proxy)?;

    // These are issued at every start, since one that an earlier run left may lack some names.
    let services = [HOME_SERVICES, REMOTE_SERVICES].map(|range| nth(range, 1).to_string());
    reissue(
        dir,
        "apiserver",
        SERVICE_NAMES
            .map(String::from)
            .into_iter()
            .chain(services)
            .collect(),
    )?;
    reissue(
        dir,
        "kubelet",
        node_address.iter().map(ToString::to_string).collect(),
    )
}

fn write_once(
    dir: &Path,
    last_file: &str,
    generate: fn() -> Result<PemFiles, rcgen::Error>,
) -> Result<(), DevError> {
    if !dir.join(last_file).exists() {
        for (name, pem) in generate().explain("cannot make certificates")? {
            write_private(&dir.join(name), &pem)?;
        }
    }
    Ok(())
}

/// Replaces `NAME.crt` with one for the same key, which has the `further` names too.
fn reissue(dir: &Path, name: &str, further: Vec<String>) -> Result<(), DevError> {
    let read = |name: &str| {
        let path = dir.join(name);
        fs::read_to_string(&path).explain(format_args!("cannot read {}", path.display()))
    };
    let authority = read("ca.crt")?;
    let authority_key = read("ca.key")?;
    let key = read(&format!("{name}.key"))?;

    let issue = || {
        let issuer = Issuer::from_ca_cert_pem(&authority, KeyPair::from_pem(&authority_key)?)?;
        let mut params = leaf_params(name, None)?;
        params
            .subject_alt_names
            .extend(CertificateParams::new(further)?.subject_alt_names);
        params.signed_by(&KeyPair::from_pem(&key)?, &issuer)
    };
    let certificate = issue().explain(format_args!("cannot make {name}.crt"))?;
    write_private(&dir.join(format!("{name}.crt")), &certificate.pem())
}

/// What the API server shows to aggregated APIs. It has an authority of its own, since whoever has
/// such a certificate can claim to be any user.
fn generate_front_proxy() -> Result<PemFiles, rcgen::Error> {
    let mut files = PemFiles::new();
    let authority = add_authority(&mut files, "front-proxy-ca")?;
    add_leaf(&mut files, &authority, "front-proxy", None)?;
    Ok(files)
}

fn generate() -> Result<PemFiles, rcgen::Error> {
    let mut files = PemFiles::new();

    let cluster = add_authority(&mut files, "ca")?;
    add_leaf(&mut files, &cluster, "apiserver", None)?;
    add_leaf(&mut files, &cluster, "kubelet", None)?;
    add_leaf(&mut files, &cluster, "admin", Some("system:masters"))?;

    // etcd has an authority of its own, or every certificate that the cluster signs would open it.
    let etcd = add_authority(&mut files, "etcd-ca")?;
    add_leaf(&mut files, &etcd, "etcd", None)?;

    let token_key = KeyPair::generate()?;
    files.push(("service-accounts.key".to_owned(), token_key.serialize_pem()));
    files.push((LAST_FILE.to_owned(), token_key.public_key_pem()));
    Ok(files)
}

/// Adds `NAME.crt` and `NAME.key` of a new authority.
fn add_authority(
    files: &mut PemFiles,
    name: &str,
) -> Result<Issuer<'static, KeyPair>, rcgen::Error> {
    let mut params = common_params(name)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);

    let key = KeyPair::generate()?;
    files.push((format!("{name}.crt"), params.self_signed(&key)?.pem()));
    files.push((format!("{name}.key"), key.serialize_pem()));
    Ok(Issuer::new(params, key))
}

/// Adds `NAME.crt` and `NAME.key`, for a server or a client.
fn add_leaf(
    files: &mut PemFiles,
    issuer: &Issuer<'_, KeyPair>,
    name: &str,
    group: Option<&str>,
) -> Result<(), rcgen::Error> {
    let key = KeyPair::generate()?;
    let certificate = leaf_params(name, group)?.signed_by(&key, issuer)?;
    files.push((format!("{name}.crt"), certificate.pem()));
    files.push((format!("{name}.key"), key.serialize_pem()));
    Ok(())
}

fn leaf_params(name: &str, group: Option<&str>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = common_params(name)?;
    // Kubernetes reads a client's organization as its group.
    if let Some(group) = group {
        params
            .distinguished_name
            .push(DnType::OrganizationName, group);
    }
    params.extended_key_usages = vec![
        ExtendedKeyUsagePurpose::ServerAuth,
        ExtendedKeyUsagePurpose::ClientAuth,
    ];
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

fn common_params(name: &str) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(NAMES.map(String::from))?;
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, format!("farnode-dev-{name}"));
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

/// The administrator's kubeconfig. It holds its keys, so it can be copied anywhere.
pub fn kubeconfig(dir: &Path, server: &str) -> Result<Value, DevError> {
    let data = |name| {
        fs::read(dir.join(name))
            .map(|pem| BASE64_STANDARD.encode(pem))
            .explain(format_args!("cannot read {name}"))
    };
    let cluster = json!({"server": server, "certificate-authority-data": data("ca.crt")?});
    let user = json!({
        "client-certificate-data": data("admin.crt")?,
        "client-key-data": data("admin.key")?,
    });

    let name = "farnode-dev";
    Ok(json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    }))
}
