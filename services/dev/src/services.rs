//! Starts farnode's services and the provider of this machine's node, for one cluster.

use std::{
    env,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use farnode_clients::provider::ProviderClient;
use farnode_core::keys;
use farnode_kube::client::Cluster;
use farnode_rules::nodes::is_node_ready;
use farnode_server::Address;
use http::Uri;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};

use crate::{
    context::DevContext,
    control_plane::{self, free_port, wait_until},
    error::{DevError, Explain},
    janitor::JanitorChore,
    local_provider::{self, LocalProvider},
    process::LoggedProcess,
    programs::{self, Programs},
};

/// The start of the names of the second cluster's processes, and of its services' logs and sockets.
pub const REMOTE_PREFIX: &str = "remote-";

/// It differs from the provider's default, so that no pod at home has the address of a remote one.
const REMOTE_POD_CIDR: &str = "10.214.0.0/16";

/// Which cluster a set of services works for.
#[derive(Clone, Copy, PartialEq)]
enum DevCluster {
    /// The home cluster, which `dev` has started.
    Started,
    /// The home cluster, which is somebody else's.
    Joined,
    /// The second cluster of `--remote`.
    Remote,
}

pub struct ClusterServices<'a> {
    dev: &'a DevContext,
    cluster: DevCluster,
    /// The directory with the pods' state, and with the keys of a control plane that is ours.
    root: PathBuf,
    kubeconfig: &'a Path,
    /// The name of the node whose pods run on this machine, and of its provider.
    node: &'a str,
}

impl<'a> ClusterServices<'a> {
    /// The services of the cluster that the user works in.
    pub fn home(dev: &'a DevContext, kubeconfig: &'a Path) -> Self {
        let cluster = if dev.args.joins_cluster() {
            DevCluster::Joined
        } else {
            DevCluster::Started
        };
        Self {
            dev,
            cluster,
            root: dev.workspace.root.clone(),
            kubeconfig,
            node: &dev.args.node,
        }
    }

    /// The services of the second cluster, whose control plane is in `root`.
    pub fn remote(dev: &'a DevContext, root: PathBuf, kubeconfig: &'a Path) -> Self {
        Self {
            dev,
            cluster: DevCluster::Remote,
            root,
            kubeconfig,
            node: "worker",
        }
    }

    /// Starts the local provider and the four services, adds them to `processes`, and waits until
    /// this machine's node is Ready. The services also dial `other_providers`.
    pub async fn start(
        &self,
        other_providers: &[ProviderClient],
        programs: &Programs,
        processes: &mut Vec<LoggedProcess>,
    ) -> Result<(), DevError> {
        let client = control_plane::client(self.kubeconfig).await?;
        self.prepare_node(&client).await?;

        let cluster = Cluster::from_file(self.kubeconfig)
            .await
            .explain("--kubeconfig")?;
        let url = cluster.url();
        let providers = self.provider_list(other_providers);
        let services = [
            (
                "provider",
                self.local_provider_flags(programs, &client, url).await,
            ),
            ("informer-cache", vec![self.kubeconfig_flag()]),
            ("node-controller", self.node_controller_flags(&providers)?),
            ("sync", self.sync_flags(&providers, url)),
            ("taint", self.taint_flags()),
        ];

        let mut sockets = Vec::new();
        for (name, flags) in services {
            processes.push(self.spawn(name, name, flags)?);
            sockets.push(self.socket(name));
        }
        for socket in &sockets {
            let is_serving = async || farnode_clients::is_serving(socket).await;
            wait_until(&socket.to_string(), processes, is_serving).await?;
        }
        self.wait_for_node(self.node, processes).await
    }

    /// Starts a subcommand of farnode. Its log and its socket are called after `name`.
    pub fn spawn(
        &self,
        name: &str,
        subcommand: &str,
        flags: Vec<String>,
    ) -> Result<LoggedProcess, DevError> {
        let dev = self.dev;
        let mut command = Command::new(&dev.farnode);
        command
            .arg(subcommand)
            .args(flags)
            .args(self.server_flags(name));

        // The services inherit FARNODE_ variables, but they cannot all serve metrics on one port.
        command.env_remove("FARNODE_METRICS_LISTEN");
        // Nor may a variable open this machine any wider to the users of a joined cluster.
        if self.cluster == DevCluster::Joined {
            command.env_remove("FARNODE_DISABLE_TAINT");
            command.env_remove("FARNODE_UNTAINTED_PROVIDER");
        }
        if !dev.args.allows_host_image() {
            command.env_remove("FARNODE_HOST_IMAGE");
        }

        LoggedProcess::start(
            &self.prefixed(name),
            command,
            &dev.workspace.logs,
            &dev.janitor,
        )
    }

    /// Waits until the node is Ready, and rid of the taint that Kubernetes puts on every new Node.
    pub async fn wait_for_node(
        &self,
        name: &str,
        processes: &mut [LoggedProcess],
    ) -> Result<(), DevError> {
        let nodes = Api::<Node>::all(control_plane::client(self.kubeconfig).await?);
        let is_ready = async || nodes.get(name).await.is_ok_and(|node| takes_pods(&node));
        wait_until(&format!("the node {name} to be Ready"), processes, is_ready).await
    }

    /// Clears away what an earlier run has left, and has the janitor end this run's pods.
    async fn prepare_node(&self, client: &Client) -> Result<(), DevError> {
        let dev = self.dev;
        dev.args
            .local_provider()
            .take_over_node(client, self.node)
            .await
            .explain(format_args!("cannot make the node {} anew", self.node))?;

        // The user is shown the warnings in this log, so they must be from this run.
        let _ = fs::remove_file(dev.workspace.logs.join(self.prefixed("provider.log")));
        dev.janitor.add(JanitorChore::Halt(self.state_dir()));
        Ok(())
    }

    fn prefixed(&self, name: &str) -> String {
        match self.cluster {
            DevCluster::Remote => format!("{REMOTE_PREFIX}{name}"),
            DevCluster::Started | DevCluster::Joined => name.to_owned(),
        }
    }

    fn socket(&self, service: &str) -> Address {
        self.dev.workspace.socket(&self.prefixed(service))
    }

    fn state_dir(&self) -> PathBuf {
        self.root.join(self.dev.args.local_provider().state_dir())
    }
}

// The flags of each process.
impl ClusterServices<'_> {
    /// What every server gets: its socket, and the TLS settings of `dev` itself.
    fn server_flags(&self, name: &str) -> Vec<String> {
        let args = &self.dev.args;
        let mut flags = vec![flag("listen", self.socket(name))];
        if args.insecure {
            flags.push("--insecure".to_owned());
        }
        for (name, file) in [
            ("tls-cert-file", &args.tls.tls_cert_file),
            ("tls-key-file", &args.tls.tls_key_file),
            ("tls-ca-file", &args.tls.tls_ca_file),
        ] {
            if let Some(file) = file {
                flags.push(flag(name, file.display()));
            }
        }
        flags
    }

    fn kubeconfig_flag(&self) -> String {
        flag("kubeconfig", self.kubeconfig.display())
    }

    fn cache_flag(&self) -> String {
        flag("cache", self.socket("informer-cache"))
    }

    /// A `--provider` flag for the local provider, and for each of the others.
    fn provider_list(&self, others: &[ProviderClient]) -> Vec<String> {
        let local = format!("{}={}", self.node, self.socket("provider"));
        let mut flags = vec![flag("provider", local)];
        for ProviderClient { name, address } in others {
            flags.push(flag("provider", format!("{name}={address}")));
        }
        flags
    }

    fn node_controller_flags(&self, providers: &[String]) -> Result<Vec<String>, DevError> {
        let mut flags = vec![self.kubeconfig_flag()];
        flags.extend_from_slice(providers);
        if self.cluster != DevCluster::Joined {
            flags.push(flag("untainted-provider", self.node));
        }

        // Only one node-controller can listen where the variable says, and that is the one at home.
        if self.cluster == DevCluster::Remote || env::var_os("FARNODE_KUBELET_LISTEN").is_none() {
            flags.push(flag("kubelet-listen", Address::loopback(free_port()?)));
        }
        if self.cluster != DevCluster::Joined {
            let pki = self.root.join("pki");
            flags.push(flag("kubelet-cert-file", pki.join("kubelet.crt").display()));
            flags.push(flag("kubelet-key-file", pki.join("kubelet.key").display()));
        }
        Ok(flags)
    }

    fn sync_flags(&self, providers: &[String], api_server: &Uri) -> Vec<String> {
        let mut flags = vec![self.kubeconfig_flag()];
        flags.extend_from_slice(providers);
        flags.push(self.cache_flag());

        // Processes, and the pods of other providers, have no route to the API server's Service.
        if local_provider::is_bare_https(api_server)
            && let Some(address) = api_server.authority()
        {
            flags.push(flag("home-api-server", address));
        }
        if self.dev.args.local_provider() == LocalProvider::Container {
            flags.push(flag("routed-provider", self.node));
        }
        flags
    }

    fn taint_flags(&self) -> Vec<String> {
        let mut flags = vec![self.kubeconfig_flag(), self.cache_flag()];
        // In somebody else's cluster, it keeps to this machine's node, and pins no DaemonSet.
        if self.cluster == DevCluster::Joined {
            let own_node = format!("{}={}", keys::PROVIDER, self.node);
            flags.push(flag("drain-selector", own_node));
            flags.push(flag("pin-daemonsets", false));
        }
        flags
    }

    /// The arguments of `farnode provider`, which begin with the provider's subcommand.
    async fn local_provider_flags(
        &self,
        programs: &Programs,
        client: &Client,
        api_server: &Uri,
    ) -> Vec<String> {
        let provider = self.dev.args.local_provider();
        let mut flags = vec![
            provider.name().to_owned(),
            flag("node", self.node),
            flag("state-dir", self.state_dir().display()),
        ];
        match provider {
            LocalProvider::Process => flags.extend(self.process_flags(programs)),
            LocalProvider::Container => {
                flags.extend(self.container_flags(programs));
                flags.extend(self.forward_flags(client, api_server).await);
            }
        }
        flags
    }

    fn process_flags(&self, programs: &Programs) -> Vec<String> {
        let mut flags = self.hide_flags();
        if let Ok(bubblewrap) = programs.path(&programs::BUBBLEWRAP) {
            flags.push(flag("bubblewrap", bubblewrap.display()));
        }
        flags
    }

    fn container_flags(&self, programs: &Programs) -> Vec<String> {
        let mut flags = Vec::new();
        for program in [programs::RUNC, programs::PASTA] {
            if !local_provider::is_chosen_by_user(&program)
                && let Ok(path) = programs.path(&program)
            {
                flags.push(flag(program.name, path.display()));
            }
        }
        if self.dev.args.allows_host_image() {
            flags.push("--host-image".to_owned());
            flags.extend(self.hide_flags());
        }
        if self.cluster == DevCluster::Remote {
            flags.push(flag("pod-cidr", REMOTE_POD_CIDR));
        }
        flags
    }

    /// Hides the workspace and the kubeconfigs from pods that see this machine's files.
    fn hide_flags(&self) -> Vec<String> {
        let mut private = vec![self.dev.workspace.root.as_path(), self.kubeconfig];
        private.extend(self.dev.args.kubeconfig.as_deref());
        private
            .into_iter()
            .map(|path| flag("hide", path.display()))
            .collect()
    }

    /// Leads containers from the `kubernetes` Service's address to the API server. If that cannot
    /// be done, it prints a warning and returns no flags.
    async fn forward_flags(&self, client: &Client, api_server: &Uri) -> Vec<String> {
        let forward = match local_provider::api_server_forward(client, api_server).await {
            Ok(forward) => forward,
            Err(error) => {
                let warning = format!("warning: pods cannot reach the API server: {error}");
                self.dev.progress.note(&warning);
                return Vec::new();
            }
        };
        // A flag takes the place of its variable, so the variable's values are passed too.
        let others = env::var("FARNODE_FORWARD").unwrap_or_default();
        others
            .split_terminator(',')
            .chain([forward.as_str()])
            .map(|forward| flag("forward", forward))
            .collect()
    }
}

/// `--NAME=VALUE`.
pub fn flag(name: &str, value: impl Display) -> String {
    format!("--{name}={value}")
}

fn takes_pods(node: &Node) -> bool {
    let mut taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    is_node_ready(node) && taints.all(|taint| taint.key != "node.kubernetes.io/not-ready")
}
