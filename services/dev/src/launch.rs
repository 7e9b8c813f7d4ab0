//! Starts everything, says how to use it, and keeps it running.

use std::{
    collections::HashMap,
    env::{self, consts},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use farnode_clients::provider::{self, Provider};
use farnode_kube::{ApiError, client::Cluster, is_node_ready, keys};
use farnode_server::{Address, Backoff};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use crate::{
    Args, Error, Explain, Progress,
    control_plane::{self, ControlPlane, wait_until},
    janitor::{Chore, Janitor},
    process::Process,
    programs::{self, Programs, Sources},
    workspace::{Workspace, private_dir},
};

const RESTART: Backoff = Backoff::from_millis(100, 10_000);

/// A little more than the time between two heartbeats.
const HEARTBEAT_WAIT: Duration = Duration::from_secs(12);

pub async fn run(args: Args) -> Result<(), Error> {
    if args.kubeconfig.is_none() {
        control_plane::check_platform(consts::OS, consts::ARCH)?;
    }
    let stop = farnode_server::shutdown_signal().explain("cannot catch signals")?;
    let farnode = env::current_exe().explain("cannot find the farnode program")?;
    let janitor = Arc::new(Janitor::start(&farnode)?);
    let workspace = Workspace::open(args.dir.as_deref(), &janitor)?;
    let dev = Dev { args, farnode, janitor, workspace, progress: Progress::default() };
    // Whichever ends first drops the processes, and the janitor then ends the pods.
    let result = tokio::select! {
        result = dev.run() => result,
        () = stop => Ok(()),
    };
    dev.progress.finish();
    result
}

struct Dev {
    args: Args,
    farnode: PathBuf,
    // Before the workspace, so that its lock is held until the janitor is done.
    janitor: Arc<Janitor>,
    workspace: Workspace,
    progress: Progress,
}

impl Dev {
    async fn run(&self) -> Result<(), Error> {
        let own = Provider { name: self.args.node.as_str().into(), address: self.workspace.socket("provider") };
        let providers: Vec<_> = std::iter::once(own).chain(self.args.providers.iter().cloned()).collect();
        provider::check(&providers, self.args.insecure).explain("--provider")?;

        let sources = Sources::from_environment(self.args.bin_dir.clone())?;
        let (programs, ControlPlane { kubeconfig, mut processes }) = match &self.args.kubeconfig {
            Some(kubeconfig) => {
                let joined = self.join(kubeconfig).await?;
                (Programs::find(&sources, &[], &self.progress).await?, joined)
            }
            None => {
                let programs = Programs::find(&sources, programs::CONTROL_PLANE, &self.progress).await?;
                let started =
                    ControlPlane::start(&self.workspace.root, &programs, &self.janitor, &self.progress).await?;
                (programs, started)
            }
        };
        let nodes = Api::<Node>::all(control_plane::client(&kubeconfig).await?);

        // Processes have no route to the API server's Service.
        let url = Cluster::from_file(&kubeconfig).await.explain("--kubeconfig")?.url().clone();
        let api_server = url
            .authority()
            .filter(|_| url.scheme_str() == Some("https") && url.path().len() <= 1)
            .map(ToString::to_string);
        self.progress.step("Starting farnode");
        let services = self.start_services(&kubeconfig, &providers, &programs, api_server.as_deref())?;
        let sockets: Vec<_> = services.iter().map(|service| self.workspace.socket(&service.name)).collect();
        processes.extend(services);
        for socket in &sockets {
            wait_until(&socket.to_string(), &mut processes, async || farnode_clients::is_serving(socket).await).await?;
        }
        wait_until("the node to be Ready", &mut processes, async || {
            nodes.get(&self.args.node).await.is_ok_and(is_ready)
        })
        .await?;
        self.progress.finish();
        let log = std::fs::read_to_string(self.workspace.logs.join("provider.log")).unwrap_or_default();
        if let Some(warning) = log.lines().find_map(|line| line.get(line.find("pods are not sandboxed")?..)) {
            self.progress.note(&format!("warning: {warning}"));
        }
        println!("{}", self.instructions(&kubeconfig, &programs)?);
        self.keep_running(processes).await;
        Ok(())
    }

    async fn join(&self, kubeconfig: &Path) -> Result<ControlPlane, Error> {
        let client = control_plane::client(kubeconfig).await?;
        client.apiserver_version().await.map_err(ApiError::from).explain("cannot reach the cluster")?;
        if self.is_taken(client).await {
            return Err(Error(format!(
                "the cluster already has a node {}; choose another name with --node",
                self.args.node
            )));
        }
        self.progress.note(&format!(
            "warning: anybody who can create pods in this cluster can now run commands on this machine. The node {} \
             keeps its taint, but any pod may tolerate that.",
            self.args.node
        ));
        Ok(ControlPlane { kubeconfig: std::path::absolute(kubeconfig).explain("--kubeconfig")?, processes: Vec::new() })
    }

    /// Whether the node is somebody else's. Another `dev` gives its node the same label, so only its heartbeats
    /// tell it from what an earlier run has left.
    async fn is_taken(&self, client: Client) -> bool {
        let name = &self.args.node;
        let Ok(node) = Api::<Node>::all(client.clone()).get(name).await else { return false };
        if node.labels().get(keys::PROVIDER) != Some(name) {
            return true;
        }
        self.progress.step(&format!("Checking that nobody else serves the node {name}"));
        let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
        let renewed = async || leases.get(name).await.ok().and_then(|lease| lease.spec?.renew_time);
        let (first, began) = (renewed().await, Instant::now());
        while began.elapsed() < HEARTBEAT_WAIT {
            sleep(Duration::from_millis(500)).await;
            if renewed().await != first {
                return true;
            }
        }
        false
    }

    fn start_services(
        &self,
        kubeconfig: &Path,
        providers: &[Provider],
        programs: &Programs,
        api_server: Option<&str>,
    ) -> Result<Vec<Process>, Error> {
        let flag = |name: &str, value: &dyn std::fmt::Display| format!("--{name}={value}");
        let state = self.workspace.root.join("state");
        // So that a warning in it is this run's.
        let _ = std::fs::remove_file(self.workspace.logs.join("provider.log"));
        self.janitor.add(Chore::Halt(state.clone()));
        let cluster = vec![flag("kubeconfig", &kubeconfig.display())];
        let cache = vec![flag("cache", &self.workspace.socket("informer-cache"))];
        let providers: Vec<_> = providers
            .iter()
            .map(|Provider { name, address }| flag("provider", &format_args!("{name}={address}")))
            .collect();
        let taint = Vec::from_iter(self.args.kubeconfig.is_none().then(|| flag("untainted-provider", &self.args.node)));
        // In somebody's cluster, the taint service keeps to this machine's node, and pins no DaemonSet.
        let scope = match self.args.kubeconfig {
            None => Vec::new(),
            Some(_) => vec![
                flag("drain-selector", &format_args!("{}={}", keys::PROVIDER, self.args.node)),
                flag("pin-daemonsets", &false),
            ],
        };
        let mut process =
            vec!["process".to_owned(), flag("node", &self.args.node), flag("state-dir", &state.display())];
        process.extend([&self.workspace.root, kubeconfig].map(|private| flag("hide", &private.display())));
        process.extend(programs.path(&programs::BUBBLEWRAP).map(|program| flag("bubblewrap", &program.display())));
        let api_server = Vec::from_iter(api_server.map(|address| flag("home-api-server", &address)));
        let mut kubelet = Vec::new();
        if env::var_os("FARNODE_KUBELET_LISTEN").is_none() {
            kubelet.push(flag("kubelet-listen", &Address::loopback(control_plane::free_port()?)));
        }
        if self.args.kubeconfig.is_none() {
            let keys = self.workspace.root.join("pki");
            kubelet.extend(
                [("kubelet-cert-file", "kubelet.crt"), ("kubelet-key-file", "kubelet.key")]
                    .map(|(name, file)| flag(name, &keys.join(file).display())),
            );
        }
        let services = [
            ("provider", process),
            ("informer-cache", cluster.clone()),
            ("node-controller", [&cluster[..], &providers, &taint, &kubelet].concat()),
            ("sync", [&cluster[..], &providers, &cache, &api_server].concat()),
            ("taint", [&cluster[..], &cache, &scope].concat()),
        ];
        let start = |(name, flags): (&str, Vec<String>)| {
            let mut command = Command::new(&self.farnode);
            command.arg(name).args(flags).arg(flag("listen", &self.workspace.socket(name)));
            // Other FARNODE_ variables reach the services, but they cannot all serve metrics on one port.
            command.args(self.args.insecure.then_some("--insecure")).env_remove("FARNODE_METRICS_LISTEN");
            if self.args.kubeconfig.is_some() {
                command.env_remove("FARNODE_DISABLE_TAINT").env_remove("FARNODE_UNTAINTED_PROVIDER");
            }
            Process::start(name, command, &self.workspace.logs, &self.janitor)
        };
        services.into_iter().map(start).collect()
    }

    fn instructions(&self, kubeconfig: &Path, programs: &Programs) -> Result<String, Error> {
        let bin = private_dir(&self.workspace.root.join("bin"))?;
        let tools = [programs::KUBECTL, programs::GRPCURL].map(|tool| (tool.name, programs.path(&tool).ok()));
        for (name, path) in tools.into_iter().chain([("farnode", Some(self.farnode.clone()))]) {
            let _ = std::fs::remove_file(bin.join(name));
            if let Some(path) = path {
                std::os::unix::fs::symlink(path, bin.join(name)).explain(format_args!("cannot link {name}"))?;
            }
        }
        let quote =
            |text: &dyn std::fmt::Display| shlex::try_quote(&text.to_string()).map(String::from).unwrap_or_default();
        let target = |service| quote(&self.workspace.socket(service).grpcurl_target());
        let job = match self.args.kubeconfig {
            None => {
                "  kubectl create job hello --image=none -- sh -c 'echo hi'\n  kubectl wait --for=condition=complete job/hello\n  kubectl logs job/hello\n"
            }
            Some(_) => "",
        };
        Ok(format!(
            "farnode is ready, with the node {node}. In another terminal:\n\n  \
             export KUBECONFIG={kubeconfig} PATH={bin}:\"$PATH\"\n  \
             kubectl get nodes\n{job}\n  \
             grpcurl -plaintext {provider} farnode.provider.v1.NodeProvider/GetInfo\n  \
             grpcurl -plaintext -d '{{\"selector\": {{\"kind\": \"Node\"}}}}' {cache} farnode.cache.v1.InformerCache/List\n  \
             farnode nodes --server {taint} list\n\n\
             Logs are in {logs}. Ctrl-C stops everything.",
            node = self.args.node,
            kubeconfig = quote(&kubeconfig.display()),
            bin = quote(&bin.display()),
            provider = target("provider"),
            cache = target("informer-cache"),
            taint = quote(&self.workspace.socket("taint")),
            logs = self.workspace.logs.display(),
        ))
    }

    /// Restarts whatever dies, more slowly if it keeps dying.
    async fn keep_running(&self, mut processes: Vec<Process>) {
        let mut deaths: HashMap<String, (u32, Instant)> = HashMap::new();
        loop {
            sleep(Duration::from_millis(100)).await;
            for process in &mut processes {
                if let Some(exit) = process.exited() {
                    self.progress.note(&format!(
                        "{} ended ({exit}); restarting it. See {}",
                        process.name,
                        process.log.display()
                    ));
                    let recent = deaths.get(&process.name).filter(|(_, due)| due.elapsed() < RESTART.longest);
                    let count = recent.map_or(1, |(count, _)| count.saturating_add(1));
                    deaths.insert(process.name.clone(), (count, Instant::now() + RESTART.after(count)));
                }
                if let Some((_, due)) =
                    deaths.get_mut(&process.name).filter(|(_, due)| process.pid().is_none() && *due <= Instant::now())
                    && let Err(error) = process.restart()
                {
                    self.progress.note(&error.to_string());
                    *due = Instant::now() + RESTART.longest;
                }
            }
        }
    }
}

/// Ready, and rid of the taint that Kubernetes puts on every new Node.
fn is_ready(node: Node) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    is_node_ready(&node) && taints.all(|taint| taint.key != "node.kubernetes.io/not-ready")
}
