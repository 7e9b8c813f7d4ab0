//! Starts etcd, the API server, the controller manager and the scheduler, on loopback.

use std::{
    fs, io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use farnode_kube::{Bucket, client::Cluster};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{Service, ServiceAccount};
use kube::{Api, Client};
use serde_json::json;
use tokio::{
    net::TcpSocket,
    time::{Instant, sleep},
};

use crate::{
    error::{DevError, Explain},
    janitor::Janitor,
    pki,
    private_files::{private_dir, write_private},
    process::LoggedProcess,
    programs::{self, Program, Programs},
    progress::StartupProgress,
    ranges::HOME_SERVICES,
};

const START_TIMEOUT: Duration = Duration::from_secs(180);

// In all flags, paths are relative to the directory of the keys, where each program runs. So no
// flag has to carry a name with a comma or a space in it.

/// The flags of both the scheduler and the controller manager.
const CONTROLLER_FLAGS: &str = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false
    --kube-api-qps=200 --kube-api-burst=400";

/// The flags of the controller manager alone.
const MANAGER_FLAGS: &str = "--root-ca-file=ca.crt
    --cluster-signing-cert-file=ca.crt --cluster-signing-key-file=ca.key
    --service-account-private-key-file=service-accounts.key --flex-volume-plugin-dir=plugins";

/// The flags of an API server that reaches pods, and so can have aggregated APIs.
const EGRESS_FLAGS: &str = "--egress-selector-config-file=egress.json
    --proxy-client-cert-file=front-proxy.crt --proxy-client-key-file=front-proxy.key
    --requestheader-client-ca-file=front-proxy-ca.crt
    --requestheader-allowed-names=farnode-dev-front-proxy
    --requestheader-username-headers=X-Remote-User --requestheader-uid-headers=X-Remote-Uid
    --requestheader-group-headers=X-Remote-Group
    --requestheader-extra-headers-prefix=X-Remote-Extra-";

/// What differs between control planes.
pub(crate) struct ControlPlaneOptions {
    pub services: Ipv4Net,
    /// The socket through which the API server reaches the cluster, if it does not do so directly.
    pub egress_socket: Option<PathBuf>,
    /// The address at which it reaches the kubelet API, if that is not loopback.
    pub node_address: Option<Ipv4Addr>,
    /// Each is NAME=true or NAME=false.
    pub feature_gates: Vec<String>,
}

/// A running control plane. Dropping it kills it.
pub struct ControlPlane {
    /// The administrator's kubeconfig. It appears only once the cluster can take pods.
    pub kubeconfig: PathBuf,
    /// Its servers, in the order in which they were started.
    pub processes: Vec<LoggedProcess>,
}

/// A loopback port for a server that starts later. On Linux it stays reserved until this process
/// ends, so nothing takes it before the server listens, or between the server's restarts. Fails if
/// no socket can be bound.
pub fn free_port() -> Result<u16, DevError> {
    let bind = || {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        io::Result::Ok((socket.local_addr()?.port(), socket))
    };
    let (port, socket) = bind().explain("cannot find a free port on 127.0.0.1")?;
    // Linux lets a server with SO_REUSEADDR, the default in Go and Rust, listen beside a socket
    // that is only bound. Other systems do not.
    if cfg!(target_os = "linux") {
        std::mem::forget(socket);
    }
    Ok(port)
}

/// Fails on a platform that Kubernetes publishes no servers for. The names are those of
/// [`std::env::consts`].
pub fn check_platform(os: &str, arch: &str) -> Result<(), DevError> {
    if os == "linux" && matches!(arch, "x86_64" | "aarch64") {
        return Ok(());
    }
    Err(DevError(format!(
        "a local control plane needs Linux on x86_64 or aarch64, and this is {os} on {arch}; \
         pass --kubeconfig FILE to use an existing cluster"
    )))
}

/// A client for the cluster of this kubeconfig. It fails if the file is unusable, and does not
/// contact the API server.
pub async fn client(kubeconfig: &Path) -> Result<Client, DevError> {
    Cluster::from_file(kubeconfig)
        .await
        .and_then(|cluster| cluster.client(Bucket::per_second(1000, 1000)))
        .map_err(|error| DevError(error.to_string()))
}

/// Waits until `done` is true. Fails as soon as one of the processes ends, or after three minutes
/// with a message that names `what`.
pub async fn wait_until(
    what: &str,
    processes: &mut [LoggedProcess],
    mut done: impl AsyncFnMut() -> bool,
) -> Result<(), DevError> {
    let deadline = Instant::now() + START_TIMEOUT;
    while !done().await {
        processes.iter_mut().try_for_each(LoggedProcess::check)?;
        if Instant::now() > deadline {
            let mut message = format!("gave up waiting for {what}");
            if let Some(newest) = processes.last() {
                message += &format!("; {} last said: {}", newest.name, newest.last_log_line());
            }
            return Err(DevError(message));
        }
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

impl ControlPlane {
    /// Starts a control plane whose data, keys, logs and kubeconfig are in `dir`, and waits until
    /// pods can be created. What an earlier run left there is used again.
    ///
    /// Fails if a server ends or does not get ready, and then kills the others.
    pub async fn start(
        dir: &Path,
        programs: &Programs,
        janitor: &Arc<Janitor>,
        progress: &StartupProgress,
    ) -> Result<Self, DevError> {
        let options = ControlPlaneOptions {
            services: HOME_SERVICES,
            egress_socket: None,
            node_address: None,
            feature_gates: Vec::new(),
        };
        Self::start_with(dir, &options, programs, janitor, progress).await
    }

    pub(crate) async fn start_with(
        dir: &Path,
        options: &ControlPlaneOptions,
        programs: &Programs,
        janitor: &Arc<Janitor>,
        progress: &StartupProgress,
    ) -> Result<Self, DevError> {
        progress.step("Starting etcd and the API server");
        let keys = private_dir(&dir.join("pki"))?;
        let logs = private_dir(&dir.join("logs"))?;
        let kubeconfig = dir.join("kubeconfig");
        // Scripts wait for this file, so one from an earlier run must not be taken for it.
        let _ = fs::remove_file(&kubeconfig);
        pki::ensure(&keys, options.node_address)?;

        let spawn = |program: &Program, flags: &str| {
            let mut command = Command::new(programs.path(program)?);
            command
                .args(flags.split_whitespace())
                .current_dir(&keys)
                .env_clear()
                .env("ETCD_UNSUPPORTED_ARCH", "arm64");
            LoggedProcess::start(program.name, command, &logs, janitor)
        };

        let etcd_url = loopback_url(free_port()?);
        let peer_url = loopback_url(free_port()?);
        let port = free_port()?;
        let mut server_flags = api_server_flags(&etcd_url, port, options.services);
        for gate in &options.feature_gates {
            server_flags += &format!(" --feature-gates={gate}");
        }
        if let Some(socket) = &options.egress_socket {
            write_private(&keys.join("egress.json"), &egress_configuration(socket))?;
            server_flags += &format!(" {EGRESS_FLAGS}");
        }
        let mut processes = vec![
            spawn(&programs::ETCD, &etcd_flags(&etcd_url, &peer_url))?,
            spawn(&programs::API_SERVER, &server_flags)?,
        ];

        // The controllers need the kubeconfig before scripts may see it, so they get their own.
        let config = format!("{:#}\n", pki::kubeconfig(&keys, &loopback_url(port))?);
        write_private(&keys.join("kubeconfig"), &config)?;
        let client = client(&keys.join("kubeconfig")).await?;
        wait_for_api_server(&client, &mut processes).await?;

        progress.step("Starting the controller manager and the scheduler");
        let manager_flags = format!("{CONTROLLER_FLAGS} {MANAGER_FLAGS}");
        processes.push(spawn(&programs::SCHEDULER, CONTROLLER_FLAGS)?);
        processes.push(spawn(&programs::CONTROLLER_MANAGER, &manager_flags)?);
        wait_for_controller_manager(client, &mut processes).await?;

        write_private(&kubeconfig, &config)?;
        Ok(Self {
            kubeconfig,
            processes,
        })
    }
}

fn loopback_url(port: u16) -> String {
    format!("https://127.0.0.1:{port}")
}

fn etcd_flags(url: &str, peer_url: &str) -> String {
    format!(
        "--data-dir=../etcd --logger=zap --log-level=warn
         --listen-client-urls={url} --advertise-client-urls={url}
         --listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url}
         --initial-cluster=default={peer_url}
         --cert-file=etcd.crt --key-file=etcd.key --trusted-ca-file=etcd-ca.crt --client-cert-auth
         --peer-cert-file=etcd.crt --peer-key-file=etcd.key --peer-trusted-ca-file=etcd-ca.crt
         --peer-client-cert-auth"
    )
}

fn api_server_flags(etcd_url: &str, port: u16, services: Ipv4Net) -> String {
    format!(
        "--etcd-servers={etcd_url}
         --etcd-cafile=etcd-ca.crt --etcd-certfile=etcd.crt --etcd-keyfile=etcd.key
         --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
         --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --client-ca-file=ca.crt
         --authorization-mode=RBAC --allow-privileged --service-cluster-ip-range={services}
         --service-account-issuer=https://kubernetes.default.svc
         --service-account-key-file=service-accounts.pub
         --service-account-signing-key-file=service-accounts.key
         --endpoint-reconciler-type=none --kubelet-preferred-address-types=InternalIP
         --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key
         --kubelet-certificate-authority=ca.crt"
    )
}

fn egress_configuration(socket: &Path) -> String {
    let transport = json!({"uds": {"udsName": socket.to_string_lossy()}});
    let connection = json!({"proxyProtocol": "HTTPConnect", "transport": transport});
    let configuration = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    });
    configuration.to_string()
}

async fn wait_for_api_server(
    client: &Client,
    processes: &mut [LoggedProcess],
) -> Result<(), DevError> {
    let readyz = http::Request::get("/readyz")
        .body(Vec::new())
        .explain("cannot build a request")?;
    // Its own Service, whose address containers use, can appear a moment after it is ready.
    let services = Api::<Service>::namespaced(client.clone(), "default");
    let is_ready = async || {
        client.request_text(readyz.clone()).await.is_ok()
            && services.get("kubernetes").await.is_ok()
    };
    wait_until("the API server", processes, is_ready).await
}

/// Waits for the default ServiceAccount, without which no pod can be created.
async fn wait_for_controller_manager(
    client: Client,
    processes: &mut [LoggedProcess],
) -> Result<(), DevError> {
    let accounts = Api::<ServiceAccount>::namespaced(client, "default");
    let has_account = async || accounts.get("default").await.is_ok();
    wait_until("the controller manager", processes, has_account).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn a_free_port_is_held_for_its_server() {
        let address = (Ipv4Addr::LOCALHOST, free_port().unwrap()).into();
        let error = TcpSocket::new_v4().unwrap().bind(address).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
        assert!(std::net::TcpStream::connect(address).is_err());

        let _server = std::net::TcpListener::bind(address).unwrap();
        assert!(std::net::TcpStream::connect(address).is_ok());
    }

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
