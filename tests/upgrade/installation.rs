//! Services and providers on a real control plane, each of which can be of either version.

use std::{path::Path, process::Command};

use farnode_dev::{janitor::JanitorChore, programs};

use crate::harness::*;

/// On a busy machine a provider may be slow to start or to answer. Its node must stay Ready.
const LONG_GRACE: &str = "--provider-grace 10m";

#[derive(Clone, Copy, Debug)]
pub enum Service {
    Cache,
    NodeController,
    Sync,
    Taint,
}

impl Service {
    pub const ALL: [Self; 4] = [Self::Sync, Self::Cache, Self::NodeController, Self::Taint];

    /// The name of its process, socket and log in the rig.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cache => "cache",
            Self::NodeController => "node-controller",
            Self::Sync => "sync",
            Self::Taint => "taint",
        }
    }
}

/// Each offers one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Provider {
    Process,
    Sim,
    Cluster,
    /// A second process provider, whose node is the only one that the taint service may drain.
    Drainable,
}

pub struct Installation {
    pair: Pair,
    pub providers: Vec<Provider>,
    /// A taint service pins in every namespace, so set this only while holding [`DAEMON_SETS`].
    pub pins_daemon_sets: bool,
}

impl Installation {
    /// Nothing runs at home yet. If there is a cluster provider, this version's process provider
    /// and services stand in for the remote's kubelet.
    pub async fn new(name: &str, providers: &[Provider]) -> Self {
        let pair = Pair::new(name).await;
        if providers.contains(&Provider::Cluster) {
            let flags = format!("--disable-taint {LONG_GRACE} {}", kubelet_flags_in(&REMOTE));
            pair.remote.process_provider("");
            pair.remote.services(&[name], &flags, "");
        }
        Self {
            pair,
            providers: providers.to_vec(),
            pins_daemon_sets: false,
        }
    }

    pub fn home(&self) -> &Rig {
        &self.pair.home
    }

    /// The name of the provider, and of its process and socket in the rig.
    pub fn name_of(&self, provider: Provider) -> String {
        let suffix = match provider {
            Provider::Process => "process",
            Provider::Sim => "sim",
            Provider::Cluster => "cluster",
            Provider::Drainable => "drainable",
        };
        format!("{}-{suffix}", self.home().name)
    }

    pub fn node_of(&self, provider: Provider) -> String {
        match provider {
            Provider::Sim => format!("{}-0", self.name_of(provider)),
            _ => self.name_of(provider),
        }
    }

    /// Starts a service as the chart does, with leader election.
    pub fn start_service(&self, service: Service, binary: &Path) {
        let home = self.home();
        let cache = format!("--cache {}", home.socket(Service::Cache.name()));
        let election = format!("--leader-elect --leader-elect-namespace {}", home.name);
        let names: Vec<_> = self.providers.iter().map(|p| self.name_of(*p)).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let providers = home.provider_flags(&names);

        let line = match service {
            Service::Cache => "informer-cache".to_owned(),
            Service::NodeController => format!(
                "node-controller {providers} {election} {LONG_GRACE} {}",
                kubelet_flags()
            ),
            Service::Sync => format!("sync {cache} {providers} {election}"),
            Service::Taint => format!(
                "taint {cache} {election} --pin-daemonsets={} \
                 --drain-selector farnode.dev/provider={}",
                self.pins_daemon_sets,
                self.name_of(Provider::Drainable)
            ),
        };
        self.start(service.name(), binary, &line);
    }

    /// Starts a provider. The services call the socket of its name, unless `flags` move it.
    pub async fn start_provider(&self, provider: Provider, binary: &Path, flags: &str) {
        let home = self.home();
        let name = self.name_of(provider);
        let line = match provider {
            Provider::Sim => format!("provider sim --nodes 1 --node-prefix {name}"),
            Provider::Cluster => format!(
                "provider cluster --node {name} --client-kubeconfig {} \
                 --remote-node-selector farnode.dev/provider={}",
                self.pair.credentials.display(),
                self.pair.remote.name
            ),
            Provider::Process | Provider::Drainable => {
                let state = home.dir.join(&name);
                home.cluster.janitor.add(JanitorChore::Halt(state.clone()));
                format!(
                    "provider process --node {name} --state-dir {} --bubblewrap {}",
                    state.display(),
                    program(programs::BUBBLEWRAP).await.display()
                )
            }
        };
        self.start(&name, binary, &format!("{line} {flags}"));
    }

    /// Runs what [`Rig::start`] would, from another binary.
    fn start(&self, name: &str, binary: &Path, line: &str) {
        let model = self.home().command(name, line);
        let mut command = Command::new(binary);
        command.args(model.get_args());
        for (variable, value) in model.get_envs() {
            command.env(variable, value.unwrap());
        }
        self.home().adopt(name, command);
    }

    /// Waits until every provider's node is Ready and has room for pods.
    pub async fn wait_for_nodes(&self) {
        let has_room = |node: &Value| node["status"]["allocatable"]["pods"] != "0";
        for provider in &self.providers {
            let node = self.node_of(*provider);
            self.home()
                .wait("nodes", &node, |node| is_ready(node) && has_room(node))
                .await;
        }
    }

    /// Runs `farnode nodes` from that binary against the taint service.
    pub async fn nodes_command(&self, binary: &Path, line: &str) -> Output {
        let server = self.home().socket(Service::Taint.name());
        let line = format!("nodes --server {server} {line}");
        run(tokio::process::Command::new(binary).args(words(&line))).await
    }
}
