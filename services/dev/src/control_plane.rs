//! etcd, the API server, the controller manager and the scheduler, on loopback.

use std::{
    net::TcpListener,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use farnode_kube::{Bucket, client::Cluster};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client};
use tokio::time::{Instant, sleep};

use crate::{
    Error, Explain, Progress,
    janitor::Janitor,
    pki,
    process::Process,
    programs::{self, Programs},
    workspace::{private_dir, write_private},
};

const START_TIMEOUT: Duration = Duration::from_secs(180);

/// A running control plane. Dropping it kills it.
pub struct ControlPlane {
    /// The administrator's.
    pub kubeconfig: PathBuf,
    pub processes: Vec<Process>,
}

/// A loopback port that is free now. It is below the range that the kernel hands to outgoing connections, so it
/// stays free while its server starts, and between its restarts.
pub fn free_port() -> Result<u16, Error> {
    let free = (0..1000)
        .map(|_| fastrand::u16(15_000..32_000))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
    free.ok_or_else(|| Error("cannot find a free port on 127.0.0.1".to_owned()))
}

/// An error on a platform that Kubernetes publishes no servers for.
pub fn check_platform(os: &str, arch: &str) -> Result<(), Error> {
    if os == "linux" && matches!(arch, "x86_64" | "aarch64") {
        return Ok(());
    }
    Err(Error(format!(
        "a local control plane needs Linux on x86_64 or aarch64, and this is {os} on {arch}; pass --kubeconfig FILE to use an existing cluster"
    )))
}

pub async fn client(kubeconfig: &Path) -> Result<Client, Error> {
    let client = async {
        Cluster::from_file(kubeconfig)
            .await?
            .client(Bucket::per_second(1000, 1000))
    };
    client.await.map_err(|error| Error(error.to_string()))
}

/// Waits for a condition, and fails early if one of the processes ends.
pub async fn wait_until(
    what: &str,
    processes: &mut [Process],
    mut done: impl AsyncFnMut() -> bool,
) -> Result<(), Error> {
    let deadline = Instant::now() + START_TIMEOUT;
    while !done().await {
        processes.iter_mut().try_for_each(Process::check)?;
        if Instant::now() > deadline {
            let last = processes
                .last()
                .map(|last| format!("; {} last said: {}", last.name, last.last_words()));
            return Err(Error(format!(
                "gave up waiting for {what}{}",
                last.unwrap_or_default()
            )));
        }
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

impl ControlPlane {
    /// Starts a control plane whose data, keys, logs and kubeconfig are in `dir`.
    pub async fn start(
        dir: &Path,
        programs: &Programs,
        janitor: &Arc<Janitor>,
        progress: &Progress,
    ) -> Result<Self, Error> {
        progress.step("Starting etcd and the API server");
        let (keys, logs, kubeconfig) = (
            private_dir(&dir.join("pki"))?,
            private_dir(&dir.join("logs"))?,
            dir.join("kubeconfig"),
        );
        // Scripts wait for this file, so one from an earlier run must not be taken for it.
        let _ = std::fs::remove_file(&kubeconfig);
        pki::ensure(&keys)?;
        let start = |program: &programs::Program, flags: &str| {
            let mut command = Command::new(programs.path(program)?);
            // Paths are relative to the keys, so that no flag has to carry a name with a comma or a space in it.
            command
                .args(flags.split_whitespace())
                .current_dir(&keys)
                .env_clear()
                .env("ETCD_UNSUPPORTED_ARCH", "arm64");
            Process::start(program.name, command, &logs, janitor)
        };

        let url = || free_port().map(|port| format!("https://127.0.0.1:{port}"));
        let (etcd, peer, port) = (url()?, url()?, free_port()?);
        let mut processes = vec![
            start(
                &programs::ETCD,
                &format!(
                    "--data-dir=../etcd --logger=zap --log-level=warn
                     --listen-client-urls={etcd} --advertise-client-urls={etcd}
                     --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}
                     --cert-file=etcd.crt --key-file=etcd.key --trusted-ca-file=etcd-ca.crt --client-cert-auth
                     --peer-cert-file=etcd.crt --peer-key-file=etcd.key --peer-trusted-ca-file=etcd-ca.crt
                     --peer-client-cert-auth"
                ),
            )?,
            start(
                &programs::API_SERVER,
                &format!(
                    "--etcd-servers={etcd} --etcd-cafile=etcd-ca.crt --etcd-certfile=etcd.crt --etcd-keyfile=etcd.key
                     --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
                     --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --client-ca-file=ca.crt
                     --authorization-mode=RBAC --allow-privileged --service-cluster-ip-range=10.96.0.0/16
                     --service-account-issuer=https://kubernetes.default.svc
                     --service-account-key-file=service-accounts.pub --service-account-signing-key-file=service-accounts.key
                     --endpoint-reconciler-type=none --kubelet-preferred-address-types=InternalIP
                     --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key
                     --kubelet-certificate-authority=ca.crt"
                ),
            )?,
        ];
        let config = format!(
            "{:#}\n",
            pki::kubeconfig(&keys, &format!("https://127.0.0.1:{port}"))?
        );
        write_private(&keys.join("kubeconfig"), &config)?;
        let client = client(&keys.join("kubeconfig")).await?;
        let probe = http::Request::get("/readyz")
            .body(Vec::new())
            .explain("cannot build a request")?;
        wait_until("the API server", &mut processes, async || {
            client.request_text(probe.clone()).await.is_ok()
        })
        .await?;

        progress.step("Starting the controller manager and the scheduler");
        let shared = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false --kube-api-qps=200 --kube-api-burst=400";
        let signing = "--root-ca-file=ca.crt --cluster-signing-cert-file=ca.crt --cluster-signing-key-file=ca.key
                       --service-account-private-key-file=service-accounts.key --flex-volume-plugin-dir=plugins";
        processes.push(start(&programs::SCHEDULER, shared)?);
        processes.push(start(
            &programs::CONTROLLER_MANAGER,
            &format!("{shared} {signing}"),
        )?);
        // No pod can be created before this exists.
        let accounts = Api::<ServiceAccount>::namespaced(client, "default");
        wait_until("the controller manager", &mut processes, async || {
            accounts.get("default").await.is_ok()
        })
        .await?;
        write_private(&kubeconfig, &config)?;
        Ok(Self {
            kubeconfig,
            processes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_platforms_are_pointed_to_an_existing_cluster() {
        assert!(check_platform("linux", "aarch64").is_ok());
        assert!(
            check_platform("macos", "aarch64")
                .unwrap_err()
                .to_string()
                .contains("--kubeconfig")
        );
    }
}
