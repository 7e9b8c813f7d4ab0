//! farnode's services and a process provider, for one cluster.

use std::{
    env,
    fmt::Display,
    path::{Path, PathBuf},
    process::Command,
};

use farnode_clients::provider::Provider;
use farnode_kube::{client::Cluster, is_node_ready, keys};
use farnode_server::Address;
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use crate::{
    Error, Explain,
    control_plane::{self, wait_until},
    janitor::Chore,
    launch::Dev,
    process::Process,
    programs::{self, Programs},
};

pub struct Site<'a> {
    pub dev: &'a Dev,
    /// Of its processes, their logs and their sockets.
    pub prefix: &'a str,
    /// Has the pods' state, and the keys of a control plane of ours.
    pub root: PathBuf,
    pub kubeconfig: &'a Path,
    /// The cluster is somebody else's.
    pub joined: bool,
    /// The process provider's node.
    pub node: &'a str,
}

pub fn flag(name: &str, value: &dyn Display) -> String {
    format!("--{name}={value}")
}

impl Site<'_> {
    fn socket(&self, service: &str) -> Address {
        self.dev
            .workspace
            .socket(&format!("{}{service}", self.prefix))
    }

    pub fn own_provider(&self) -> Provider {
        Provider {
            name: self.node.into(),
            address: self.socket("provider"),
        }
    }

    /// Starts a subcommand of farnode on the socket of that name.
    pub fn spawn(
        &self,
        name: &str,
        subcommand: &str,
        flags: Vec<String>,
    ) -> Result<Process, Error> {
        let mut command = Command::new(&self.dev.farnode);
        command
            .arg(subcommand)
            .args(flags)
            .arg(flag("listen", &self.socket(name)));
        // Other FARNODE_ variables reach the services, but they cannot all serve metrics on one port.
        command
            .args(self.dev.args.insecure.then_some("--insecure"))
            .env_remove("FARNODE_METRICS_LISTEN");
        let tls = &self.dev.args.tls;
        for (name, file) in [
            ("cert", &tls.tls_cert_file),
            ("key", &tls.tls_key_file),
            ("ca", &tls.tls_ca_file),
        ] {
            command.args(
                file.iter()
                    .map(|file| flag(&format!("tls-{name}-file"), &file.display())),
            );
        }
        if self.joined {
            command
                .env_remove("FARNODE_DISABLE_TAINT")
                .env_remove("FARNODE_UNTAINTED_PROVIDER");
        }
        Process::start(
            &format!("{}{name}", self.prefix),
            command,
            &self.dev.workspace.logs,
            &self.dev.janitor,
        )
    }

    /// Starts the services, with these providers besides its own, and waits for its node.
    pub async fn start(
        &self,
        others: &[Provider],
        programs: &Programs,
        processes: &mut Vec<Process>,
    ) -> Result<(), Error> {
        let (state, workspace) = (self.root.join("state"), &self.dev.workspace);
        // So that a warning in it is this run's.
        let _ = std::fs::remove_file(workspace.logs.join(format!("{}provider.log", self.prefix)));
        self.dev.janitor.add(Chore::Halt(state.clone()));
        let cluster = vec![flag("kubeconfig", &self.kubeconfig.display())];
        let cache = vec![flag("cache", &self.socket("informer-cache"))];
        let providers: Vec<_> = [self.own_provider()]
            .iter()
            .chain(others)
            .map(|Provider { name, address }| flag("provider", &format_args!("{name}={address}")))
            .collect();
        let taint = Vec::from_iter((!self.joined).then(|| flag("untainted-provider", &self.node)));
        // In somebody's cluster, the taint service keeps to this machine's node, and pins no DaemonSet.
        let mut scope = Vec::new();
        if self.joined {
            scope = vec![
                flag(
                    "drain-selector",
                    &format_args!("{}={}", keys::PROVIDER, self.node),
                ),
                flag("pin-daemonsets", &false),
            ];
        }
        let mut process = vec![
            "process".to_owned(),
            flag("node", &self.node),
            flag("state-dir", &state.display()),
        ];
        let private = [
            Some(&*workspace.root),
            Some(self.kubeconfig),
            self.dev.args.kubeconfig.as_deref(),
        ];
        process.extend(
            private
                .into_iter()
                .flatten()
                .map(|private| flag("hide", &private.display())),
        );
        process.extend(
            programs
                .path(&programs::BUBBLEWRAP)
                .map(|program| flag("bubblewrap", &program.display())),
        );
        // Processes have no route to the API server's Service.
        let url = Cluster::from_file(self.kubeconfig)
            .await
            .explain("--kubeconfig")?
            .url()
            .clone();
        let api_server = url
            .authority()
            .filter(|_| url.scheme_str() == Some("https") && url.path().len() <= 1);
        let api_server =
            Vec::from_iter(api_server.map(|address| flag("home-api-server", &address)));
        let mut kubelet = Vec::new();
        if env::var_os("FARNODE_KUBELET_LISTEN").is_none() || !self.prefix.is_empty() {
            kubelet.push(flag(
                "kubelet-listen",
                &Address::loopback(control_plane::free_port()?),
            ));
        }
        if !self.joined {
            let files = [
                ("kubelet-cert-file", "pki/kubelet.crt"),
                ("kubelet-key-file", "pki/kubelet.key"),
            ];
            kubelet.extend(files.map(|(name, file)| flag(name, &self.root.join(file).display())));
        }
        let services = [
            ("provider", process),
            ("informer-cache", cluster.clone()),
            (
                "node-controller",
                [&cluster[..], &providers, &taint, &kubelet].concat(),
            ),
            (
                "sync",
                [&cluster[..], &providers, &cache, &api_server].concat(),
            ),
            ("taint", [&cluster[..], &cache, &scope].concat()),
        ];
        let sockets = services.each_ref().map(|(name, _)| self.socket(name));
        for (name, flags) in services {
            processes.push(self.spawn(name, name, flags)?);
        }
        for socket in &sockets {
            wait_until(&socket.to_string(), processes, async || {
                farnode_clients::is_serving(socket).await
            })
            .await?;
        }
        self.wait_for_node(self.node, processes).await
    }

    /// Until it is Ready, and rid of the taint that Kubernetes puts on every new Node.
    pub async fn wait_for_node(&self, name: &str, processes: &mut [Process]) -> Result<(), Error> {
        let nodes = Api::<Node>::all(control_plane::client(self.kubeconfig).await?);
        let is_ready = |node: Node| {
            let mut taints = node
                .spec
                .iter()
                .flat_map(|spec| spec.taints.iter().flatten());
            is_node_ready(&node) && taints.all(|taint| taint.key != "node.kubernetes.io/not-ready")
        };
        wait_until(
            &format!("the node {name} to be Ready"),
            processes,
            async || nodes.get(name).await.is_ok_and(is_ready),
        )
        .await
    }
}
