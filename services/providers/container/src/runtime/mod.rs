//! A pod's supervisor: the pod runner, on a runtime whose containers are images under runc.
//!
//! ```text
//! once      pod_sandbox: devices ─▶ claims to their fsGroup ─▶ the network ─▶ host_ports
//! prepare   image_volumes, attached ─▶ image ─▶ pause ─▶ bundle: the root file system ─▶ its user
//! start     volumes into the bundle ─▶ config ─▶ runc run ─▶ container: exec, processes, the end
//! ```
//!
//! The supervisor is PID 1 of a PID and a mount namespace of its own, so its death leaves no
//! process and no mount of its pod. It stays in the machine's network, where its pulls go.

mod attached;
mod bundle;
mod capabilities;
mod config;
mod container;
mod context;
mod devices;
mod host_image;
mod host_ports;
mod image;
mod image_volumes;
mod memory;
mod pause;
mod pod_sandbox;
mod prepared;
mod processes;
mod reaper;
mod runc;
mod seccomp;
mod settings;
mod size_limits;
pub mod support;
mod sysctls;
mod tmpfs;
mod walk;

use std::{collections::HashMap, fs::File, io, os::fd::AsFd, sync::Arc};

use farnode_images::Image;
use farnode_pod::{PrepareError, manifest::PodSpec};
use farnode_pod_runner::{
    Runtime, files,
    runtime::{Events, Prepared},
    state::PodDir,
    supervisor::{self, Sockets},
    volumes::Ownership,
};
use farnode_proto::provider::{Container, Pod};
use farnode_provider_kit::async_trait;
use parking_lot::Mutex;
use rustix::mount::{MountFlags, mount};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::OnceCell,
};

pub use self::{bundle::try_mounts, settings::RuncSettings};
use self::{
    context::RuncPodContext,
    image_volumes::ImageVolumes,
    pause::Pause,
    pod_sandbox::PodSandbox,
    prepared::{PreparedRun, RunParts},
    processes::PodProcesses,
    reaper::Reaper,
};
use crate::{
    error::ActionContext,
    layout,
    node::{
        namespaces::Namespaces,
        switch::{enter_network, stop_mount_propagation},
    },
};

/// The pod runner's [`Runtime`] for one pod.
struct RuncRuntime {
    context: Arc<RuncPodContext>,
    /// It is made when the first container is prepared.
    sandbox: OnceCell<Arc<PodSandbox>>,
    /// Each container's last image, kept from collection for its restarts.
    images: Mutex<HashMap<String, Arc<Image>>>,
    image_volumes: ImageVolumes,
    pause: Pause,
}

/// Supervises one pod. The process must be new in its namespaces, and have the descriptor of the
/// node's network namespace as its standard output.
pub async fn supervise(settings: RuncSettings, dir: PodDir) -> io::Result<()> {
    // Leave the provider's session, so that neither its Ctrl-C nor its terminal's hang-up reaches
    // the pod.
    rustix::process::setsid()?;
    stop_mount_propagation()?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "/proc", "proc", flags, None).cannot("mount /proc")?;
    // Containers inherit the limit, and servers expect as many descriptors as under a kubelet.
    farnode_server::raise_file_limit();
    // Under nohup the provider ignores SIGHUP, and containers would inherit that. A handler is not
    // inherited, so installing one gives them the default action back.
    let _hangups = signal(SignalKind::hangup())?;

    let node = Namespaces {
        user: File::open("/proc/self/ns/user")?,
        network: io::stdout().as_fd().try_clone_to_owned()?.into(),
    };
    let sharing = UnixListener::from_std(files::listen(&layout::namespaces_socket(&dir))?)?;
    let sockets = Sockets::from_launcher(&dir)?;
    let backoff_base = settings.restart_backoff;

    let context = Arc::new(RuncPodContext {
        spec: PodSpec::of(&dir.read_pod()?.0).map_err(io::Error::other)?,
        dir: dir.clone(),
        settings,
        node,
        reaper: Reaper::default(),
        processes: PodProcesses::default(),
    });
    let runtime = Arc::new(RuncRuntime {
        context: context.clone(),
        sandbox: OnceCell::new(),
        images: Mutex::default(),
        image_volumes: ImageVolumes::default(),
        pause: Pause::default(),
    });
    let life = async {
        let result = supervisor::supervise(dir, runtime.clone(), sockets, backoff_base).await;
        runtime.pause.stop().await;
        result
    };
    let enforce_pod_limit = async {
        match memory::limit_in(&context.spec.resources.limits) {
            Some(limit) => context.processes.keep_below(limit).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        biased;
        failure = context.reaper.run() => failure,
        never = context.node.share(sharing) => never,
        never = enforce_pod_limit => never,
        result = life => result,
    }
}

impl RuncRuntime {
    /// The pod's sandbox, which the first call makes. After an error, the next call tries again.
    async fn sandbox(
        &self,
        pod: &Pod,
        events: &dyn Events,
    ) -> Result<Arc<PodSandbox>, PrepareError> {
        let create = async || {
            let sandbox = PodSandbox::create(&self.context, pod, events).await?;
            self.warn_of_missing_ids(events);
            io::Result::Ok(Arc::new(sandbox))
        };
        match self.sandbox.get_or_try_init(create).await {
            Ok(sandbox) => Ok(sandbox.clone()),
            Err(error) => Err(PrepareError::Sandbox(error.to_string())),
        }
    }

    /// The container's image, pulled if need be. `None` for the host image.
    async fn image(
        &self,
        pod: &Pod,
        spec: &Container,
        manifest: &PodSpec,
        events: &dyn Events,
    ) -> Result<Option<Arc<Image>>, PrepareError> {
        if self.context.settings.host_image && spec.image == host_image::NAME {
            return Ok(None);
        }
        let own = manifest.container(&spec.name);
        let policy = own.and_then(|own| own.image_pull_policy);
        let image = Arc::new(image::obtain(&self.context, pod, &spec.image, policy, events).await?);
        self.images.lock().insert(spec.name.clone(), image.clone());
        Ok(Some(image))
    }

    /// The PID namespace that the container is to be in, unless that is one of its own.
    async fn processes_to_join(
        &self,
        sandbox: &PodSandbox,
        pod: &Pod,
        spec: &Container,
    ) -> Result<Option<File>, PrepareError> {
        if self.context.spec.share_process_namespace {
            let shared = self.pause.namespace(&self.context, sandbox, &pod.uid).await;
            let failed = |error| PrepareError::Sandbox(format!("shareProcessNamespace: {error}"));
            return shared.map(Some).map_err(failed);
        }
        if spec.target.is_empty() {
            return Ok(None);
        }
        let target = self.context.processes.get(&spec.target);
        match target.map(|target| target.init.pid_namespace()) {
            Some(Ok(namespace)) => Ok(Some(namespace)),
            _ => Err(PrepareError::TargetNotRunning(spec.target.clone())),
        }
    }

    fn warn_of_missing_ids(&self, events: &dyn Events) {
        if !self.context.has_id_range() {
            let message = "This node has no range of subordinate ids, so containers stay root: \
                changes of user and owner are faked, and fsGroup and supplementalGroups are \
                ignored. An entry point that restarts itself until it is not root, as many \
                databases' do, never gets further. The node's user needs the uidmap package, and \
                a line in /etc/subuid and /etc/subgid";
            events.record(true, "NoSubordinateIds", message);
        }
    }
}

#[async_trait]
impl Runtime for RuncRuntime {
    async fn prepare(
        &self,
        pod: &Pod,
        spec: &Container,
        events: &dyn Events,
    ) -> Result<Box<dyn Prepared>, PrepareError> {
        let sandbox = self.sandbox(pod, events).await?;
        // This is tried before any pull too, since it is tried again at a steady pace.
        self.processes_to_join(&sandbox, pod, spec).await?;
        let context = &self.context;
        let images = self
            .image_volumes
            .open(context, &sandbox, pod, spec, events);
        let volumes = attached::open(context, pod, spec, images.await?)
            .map_err(|error| PrepareError::Mount(error.to_string()))?;
        let manifest = PodSpec::of(pod).map_err(PrepareError::Config)?;
        let parts = RunParts {
            image: self.image(pod, spec, &manifest, events).await?,
            joined_processes: self.processes_to_join(&sandbox, pod, spec).await?,
            manifest,
            volumes,
        };
        Ok(Box::new(PreparedRun::new(
            context.clone(),
            sandbox,
            parts,
            pod,
            spec,
        )?))
    }

    fn admit_ephemeral(&self, pod: &Pod, spec: &Container) -> Result<(), String> {
        support::check_ephemeral(pod, &spec.name)
    }

    fn ips(&self) -> Vec<String> {
        match self.sandbox.get() {
            Some(sandbox) => vec![sandbox.ip.to_string()],
            None => Vec::new(),
        }
    }

    fn ownership(&self) -> Ownership {
        self.context.ownership()
    }

    fn probe_host(&self) -> String {
        self.ips().concat()
    }

    fn enter_network(&self) -> io::Result<()> {
        let sandbox = self
            .sandbox
            .get()
            .ok_or_else(|| io::Error::other("the pod has no network yet"))?;
        enter_network(&sandbox.network)
    }

    async fn overuse(&self) -> String {
        size_limits::until_exceeded(&self.context).await
    }

    fn has_volatile_volumes(&self) -> bool {
        self.context
            .spec
            .volumes
            .iter()
            .any(|volume| volume.is_in_memory())
    }
}
