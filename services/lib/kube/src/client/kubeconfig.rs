//! Reads a kubeconfig's current context.
//!
//! kube's own loader also reads the proxy variables, and fails on values that kubectl takes, such
//! as a `NO_PROXY` that ends in a comma. It has no way to leave them out.

use kube::{
    Config,
    config::{ExecAuthCluster, Kubeconfig, KubeconfigError},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{error::ConfigProblem, proxy::ProxyRule};

/// The current context's address and credentials, and how its proxy is chosen.
pub fn current_context(file: Kubeconfig) -> Result<(Config, ProxyRule), ConfigProblem> {
    let name = file
        .current_context
        .ok_or(KubeconfigError::CurrentContextNotSet)?;
    let context = file
        .contexts
        .into_iter()
        .find(|context| context.name == name)
        .and_then(|named| named.context)
        .ok_or(KubeconfigError::LoadContext(name))?;
    let cluster = file
        .clusters
        .into_iter()
        .find(|cluster| cluster.name == context.cluster)
        .and_then(|named| named.cluster)
        .ok_or(KubeconfigError::LoadClusterOfContext(context.cluster))?;
    // As with kubectl, a context may have no user.
    let user = file
        .auth_infos
        .into_iter()
        .find(|user| Some(&user.name) == context.user.as_ref())
        .and_then(|named| named.auth_info);
    // This has the authority's certificates, whether the kubeconfig holds them or names a file.
    let loaded = ExecAuthCluster::try_from(&cluster)?;

    let server = cluster.server.ok_or(KubeconfigError::MissingClusterUrl)?;
    let mut config = Config::new(server.parse().map_err(KubeconfigError::ParseClusterUrl)?);
    if let Some(namespace) = context.namespace {
        config.default_namespace = namespace;
    }
    if let Some(pem) = &loaded.certificate_authority_data {
        config.root_cert = Some(certificates(pem)?);
    }
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.disable_compression = cluster.disable_compression.unwrap_or(false);
    config.tls_server_name = cluster.tls_server_name;
    config.auth_info = user.unwrap_or_default();
    if let Some(plugin) = &mut config.auth_info.exec
        && plugin.provide_cluster_info
    {
        plugin.cluster = Some(loaded);
    }
    let proxy = match cluster.proxy_url {
        Some(url) if !url.is_empty() => ProxyRule::Always(url),
        _ => ProxyRule::Environment,
    };
    Ok((config, proxy))
}

fn certificates(pem: &[u8]) -> Result<Vec<Vec<u8>>, ConfigProblem> {
    CertificateDer::pem_slice_iter(pem)
        .map(|certificate| certificate.map(|der| der.to_vec()))
        .collect::<Result<_, _>>()
        .map_err(|_| ConfigProblem::new("its certificate authority is not PEM"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn all_but_the_proxy_is_read_as_kube_reads_it() {
        // "-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----\n"
        let authority =
            "LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCkFRSUQKLS0tLS1FTkQgQ0VSVElGSUNBVEUtLS0tLQo=";
        let file = json!({
            "current-context": "b",
            "contexts": [
                {"name": "a", "context": {"cluster": "other"}},
                {"name": "b", "context": {"cluster": "c", "user": "u", "namespace": "team"}},
            ],
            "clusters": [
                {"name": "other", "cluster": {"server": "https://other.test"}},
                {"name": "c", "cluster": {
                    "server": "https://c.test:6443/path",
                    "certificate-authority-data": authority,
                    "insecure-skip-tls-verify": true,
                    "disable-compression": true,
                    "tls-server-name": "name.test",
                }},
            ],
            "users": [
                {"name": "other", "user": {"username": "other"}},
                {"name": "u", "user": {"exec": {"command": "login", "provideClusterInfo": true}}},
            ],
        });
        let file: Kubeconfig = serde_json::from_value(file).unwrap();
        let (ours, _) = current_context(file.clone()).unwrap();
        let mut theirs = Config::try_from(file).unwrap();
        theirs.proxy_url = None;
        assert_eq!(ours.root_cert, Some(vec![vec![1, 2, 3]]));
        assert_eq!(format!("{ours:?}"), format!("{theirs:?}"));
    }
}
