//! Starts everything, says how to use it, and keeps it running.

use std::{
    collections::HashMap,
    env::{self, consts},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use farnode_clients::provider::{self, Provider};
use farnode_kube::{ApiError, keys};
use farnode_server::Backoff;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use crate::{
    Args, Error, Explain, Progress,
    control_plane::{self, ControlPlane},
    janitor::Janitor,
    process::Process,
    programs::{self, Programs, Sources},
    site::{Site, flag},
    workspace::{Workspace, private_dir},
};

/// The node of `--remote`, its provider, and its directory.
const REMOTE: &str = "remote";

const RESTART: Backoff = Backoff::from_millis(100, 10_000);

/// A little more than the time between two heartbeats.
const HEARTBEAT_WAIT: Duration = Duration::from_secs(12);

pub async fn run(args: Args) -> Result<(), Error> {
    if args.kubeconfig.is_none() || args.remote {
        control_plane::check_platform(consts::OS, consts::ARCH)?;
    }
    let stop = farnode_server::shutdown_signal().explain("cannot catch signals")?;
    let farnode = env::current_exe().explain("cannot find the farnode program")?;
    let janitor = Arc::new(Janitor::start(&farnode)?);
    let workspace = Workspace::open(args.dir.as_deref(), &janitor)?;
    let dev = Dev {
        args,
        farnode,
        janitor,
        workspace,
        progress: Progress::default(),
    };
    // Whichever ends first drops the processes, and the janitor then ends the pods.
    let result = tokio::select! {
        result = dev.run() => result,
        () = stop => Ok(()),
    };
    dev.progress.finish();
    result
}

pub struct Dev {
    pub args: Args,
    pub farnode: PathBuf,
    // Before the workspace, so that its lock is held until the janitor is done.
    pub janitor: Arc<Janitor>,
    pub workspace: Workspace,
    progress: Progress,
}

impl Dev {
    async fn run(&self) -> Result<(), Error> {
        let own = Provider {
            name: self.args.node.as_str().into(),
            address: self.workspace.socket("provider"),
        };
        let mut others = self.args.providers.clone();
        others.extend(self.args.remote.then(|| Provider {
            name: REMOTE.into(),
            address: self.workspace.socket("cluster"),
        }));
        provider::check(
            &[&[own][..], &others].concat(),
            self.args.insecure || self.args.tls.is_on(),
        )
        .explain("--provider")?;

        let joined = match &self.args.kubeconfig {
            Some(kubeconfig) => Some(self.join(kubeconfig).await?),
            None => None,
        };
        let required = if self.needs_control_plane() {
            programs::CONTROL_PLANE
        } else {
            &[]
        };
        let programs = Programs::find(
            &Sources::from_environment(self.args.bin_dir.clone())?,
            required,
            &self.progress,
        )
        .await?;
        let ControlPlane {
            kubeconfig,
            mut processes,
        } = match joined {
            Some(joined) => joined,
            None => {
                ControlPlane::start(
                    &self.workspace.root,
                    &programs,
                    &self.janitor,
                    &self.progress,
                )
                .await?
            }
        };
        let (root, joined) = (self.workspace.root.clone(), self.args.kubeconfig.is_some());
        let home = Site {
            dev: self,
            prefix: "",
            root,
            kubeconfig: &kubeconfig,
            joined,
            node: &self.args.node,
        };
        if self.args.remote {
            self.start_remote(&home, &programs, &mut processes).await?;
        }
        self.progress.step("Starting farnode");
        home.start(&others, &programs, &mut processes).await?;
        if self.args.remote {
            home.wait_for_node(REMOTE, &mut processes).await?;
        }
        self.progress.finish();
        let log =
            std::fs::read_to_string(self.workspace.logs.join("provider.log")).unwrap_or_default();
        if let Some(warning) = log
            .lines()
            .find_map(|line| line.get(line.find("pods are not sandboxed")?..))
        {
            self.progress.note(&format!("warning: {warning}"));
        }
        println!("{}", self.instructions(&kubeconfig, &programs)?);
        self.keep_running(processes).await;
        Ok(())
    }

    fn needs_control_plane(&self) -> bool {
        self.args.kubeconfig.is_none() || self.args.remote
    }

    /// Starts the second cluster, and the provider that makes it a node at home.
    async fn start_remote(
        &self,
        home: &Site<'_>,
        programs: &Programs,
        processes: &mut Vec<Process>,
    ) -> Result<(), Error> {
        let root = self.workspace.root.join(REMOTE);
        let ControlPlane {
            kubeconfig,
            processes: plane,
        } = ControlPlane::start(&root, programs, &self.janitor, &self.progress).await?;
        processes.extend(plane.into_iter().map(|mut process| {
            process.name.insert_str(0, "remote-");
            process
        }));
        self.progress.step("Starting the remote cluster's node");
        Site {
            dev: self,
            prefix: "remote-",
            root,
            kubeconfig: &kubeconfig,
            joined: false,
            node: "worker",
        }
        .start(&[], programs, processes)
        .await?;
        let flags = vec![
            "cluster".to_owned(),
            flag("node", &REMOTE),
            flag("client-kubeconfig", &kubeconfig.display()),
        ];
        processes.push(home.spawn("cluster", "provider", flags)?);
        Ok(())
    }

    async fn join(&self, kubeconfig: &Path) -> Result<ControlPlane, Error> {
        let client = control_plane::client(kubeconfig).await?;
        client
            .apiserver_version()
            .await
            .map_err(ApiError::from)
            .explain("cannot reach the cluster")?;
        if self.is_taken(&client, &self.args.node).await {
            return Err(Error(format!(
                "the cluster already has a node {}; choose another name with --node",
                self.args.node
            )));
        }
        if self.args.remote && self.is_taken(&client, REMOTE).await {
            return Err(Error(format!(
                "the cluster already has a node {REMOTE}, which --remote would need"
            )));
        }
        self.progress.note(&format!(
            "warning: anybody who can create pods in this cluster can now run commands on this machine. The node {} \
             keeps its taint, but any pod may tolerate that.",
            self.args.node
        ));
        Ok(ControlPlane {
            kubeconfig: std::path::absolute(kubeconfig).explain("--kubeconfig")?,
            processes: Vec::new(),
        })
    }

    /// Whether the node is somebody else's. Another `dev` gives its node the same label, so only its heartbeats
    /// tell it from what an earlier run has left.
    async fn is_taken(&self, client: &Client, name: &str) -> bool {
        let Ok(node) = Api::<Node>::all(client.clone()).get(name).await else {
            return false;
        };
        if node
            .labels()
            .get(keys::PROVIDER)
            .is_none_or(|provider| provider != name)
        {
            return true;
        }
        self.progress
            .step(&format!("Checking that nobody else serves the node {name}"));
        let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
        let renewed = async || {
            leases
                .get(name)
                .await
                .ok()
                .and_then(|lease| lease.spec?.renew_time)
        };
        let (first, began) = (renewed().await, Instant::now());
        while began.elapsed() < HEARTBEAT_WAIT {
            sleep(Duration::from_millis(500)).await;
            if renewed().await != first {
                return true;
            }
        }
        false
    }

    fn instructions(&self, kubeconfig: &Path, programs: &Programs) -> Result<String, Error> {
        let bin = private_dir(&self.workspace.root.join("bin"))?;
        let tools = [programs::KUBECTL, programs::GRPCURL]
            .map(|tool| (tool.name, programs.path(&tool).ok()));
        for (name, path) in tools
            .into_iter()
            .chain([("farnode", Some(self.farnode.clone()))])
        {
            let _ = std::fs::remove_file(bin.join(name));
            if let Some(path) = path {
                std::os::unix::fs::symlink(path, bin.join(name))
                    .explain(format_args!("cannot link {name}"))?;
            }
        }
        let quote = |text: &dyn std::fmt::Display| {
            shlex::try_quote(&text.to_string())
                .map(String::from)
                .unwrap_or_default()
        };
        let target = |service| quote(&self.workspace.socket(service).grpcurl_target());
        let job = match self.args.kubeconfig {
            None => {
                "  kubectl create job hello --image=none -- sh -c 'echo hi'\n  kubectl wait --for=condition=complete job/hello\n  kubectl logs job/hello\n"
            }
            Some(_) => "",
        };
        let remote = match self.args.remote {
            true => format!(
                "\nA second cluster is the node remote:\n\n  \
 kubectl run far --image=none --restart=Never --overrides='{{\"spec\": {{\"nodeName\": \"remote\"}}}}' -- echo hi from afar\n  \
 kubectl wait --for=jsonpath={{.status.phase}}=Succeeded pod/far\n  \
 kubectl logs far\n  \
 kubectl --kubeconfig {} get pods\n",
                quote(
                    &self
                        .workspace
                        .root
                        .join(REMOTE)
                        .join("kubeconfig")
                        .display()
                )
            ),
            false => String::new(),
        };
        Ok(format!(
            "farnode is ready, with the node {node}. In another terminal:\n\n  \
             export KUBECONFIG={kubeconfig} PATH={bin}:\"$PATH\"\n  \
             kubectl get nodes\n{job}\n  \
             grpcurl -plaintext {provider} farnode.provider.v1.NodeProvider/GetInfo\n  \
             grpcurl -plaintext -d '{{\"selector\": {{\"kind\": \"Node\"}}}}' {cache} farnode.cache.v1.InformerCache/List\n  \
             farnode nodes --server {taint} list\n{remote}\n\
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
                    let recent = deaths
                        .get(&process.name)
                        .filter(|(_, due)| due.elapsed() < RESTART.longest);
                    let count = recent.map_or(1, |(count, _)| count.saturating_add(1));
                    deaths.insert(
                        process.name.clone(),
                        (count, Instant::now() + RESTART.after(count)),
                    );
                }
                if let Some((_, due)) = deaths
                    .get_mut(&process.name)
                    .filter(|(_, due)| process.pid().is_none() && *due <= Instant::now())
                    && let Err(error) = process.restart()
                {
                    self.progress.note(&error.to_string());
                    *due = Instant::now() + RESTART.longest;
                }
            }
        }
    }
}
