//! Starts a container's command on this machine, under bubblewrap or bare.

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use farnode_pod::{
    PrepareError, command,
    fields::FieldUsage,
    manifest::{PodSpec, spec_json},
    resolver,
};
use farnode_pod_runner::{
    Runtime,
    bare::BareFiles,
    init::{ContainerSetup, Init, Spawn},
    machine,
    mounts::{AttachedVolumes, Mounts, absolute, through_var_run},
    runtime::{Events, Prepared, Started},
    state::PodDir,
    stdio::Wiring,
    volumes::{FileOwner, Ownership, make_dir, make_traversable_dir, write_file},
};
use farnode_proto::provider::{Container, ContainerStatus, Pod};
use farnode_provider_kit::async_trait;
use tokio::{process::Command, sync::Mutex};

use super::{
    bubblewrap::{self, SandboxParts},
    pid_namespace::JoinedNamespaces,
    ports,
};
use crate::{container_id, init, settings::ProcessSettings};

/// The runtime of one pod. Clones share its state.
#[derive(Clone)]
pub struct HostRuntime {
    dir: PodDir,
    settings: ProcessSettings,
    /// The container ID of each container's latest run.
    runs: Arc<parking_lot::Mutex<HashMap<String, String>>>,
    /// With `shareProcessNamespace`: a sandbox with no command, which holds the pod's processes.
    pause: Arc<Mutex<Option<Init>>>,
    has_checked_pod: Arc<AtomicBool>,
}

/// A run that has yet to start.
struct PreparedProcess {
    runtime: HostRuntime,
    manifest: PodSpec,
    joined: Option<JoinedNamespaces>,
}

/// The name under which the pause sandbox has its files. No container's name has an underscore.
const PAUSE: &str = "_pause";

/// How a container sees the machine.
struct MachineView {
    /// A command that runs the farnode program with this view.
    farnode: Command,
    home: PathBuf,
    /// The directory below which the container finds its mounts: its `FARNODE_ROOT`.
    root: PathBuf,
    working_dir: PathBuf,
}

#[async_trait]
impl Runtime for HostRuntime {
    async fn prepare(
        &self,
        pod: &Pod,
        spec: &Container,
        events: &dyn Events,
    ) -> Result<Box<dyn Prepared>, PrepareError> {
        let manifest = PodSpec::of(pod).unwrap_or_default();
        // Later, the pod's own containers may be what listens.
        if !self.has_checked_pod.swap(true, Ordering::Relaxed) {
            warn_of_shortfalls(pod, &manifest, events);
        }
        Ok(Box::new(PreparedProcess {
            joined: self.processes_to_join(pod, spec, &manifest).await?,
            runtime: self.clone(),
            manifest,
        }))
    }

    fn admit_ephemeral(&self, pod: &Pod, spec: &Container) -> Result<(), String> {
        let column = self.settings.isolation.field_decisions();
        FieldUsage::of_ephemeral(&spec_json(pod), &spec.name).admit_to(column)?;
        command::require_program(spec, "the process provider")
    }

    fn ips(&self) -> Vec<String> {
        self.settings.ips.clone()
    }

    fn ownership(&self) -> Ownership {
        Ownership {
            user: self.settings.isolation.user,
            ..Default::default()
        }
    }

    fn kill_leftovers(&self, container: &ContainerStatus) {
        container_id::kill_leftovers(container);
    }
}

#[async_trait]
impl Prepared for PreparedProcess {
    async fn start(self: Box<Self>, pod: &Pod, spec: &Container) -> io::Result<Started> {
        let runtime = self.runtime;
        let has_joined = self.joined.is_some();
        let mut init = runtime.start_init(pod, spec, &self.manifest, self.joined)?;
        if has_joined {
            init.track_members().await?;
        }
        let words = command::command_line(pod, spec, &runtime.settings.ips, &[], &[]);
        let wiring = Wiring {
            stdin: spec.stdin,
            terminal: spec.tty,
        };
        let (process, pid) = init
            .start_command(words, wiring, ContainerSetup::default())
            .await?;

        // Under bubblewrap the command's PID is one of the sandbox's own namespace.
        let leader = match runtime.settings.isolation.bubblewrap {
            Some(_) => init.pid,
            None => pid,
        };
        let container_id = container_id::of(leader);
        runtime
            .runs
            .lock()
            .insert(spec.name.clone(), container_id.clone());
        Ok(Started {
            container_id,
            sandbox: Box::new(init),
            process,
        })
    }
}

impl HostRuntime {
    pub fn new(dir: PodDir, settings: ProcessSettings) -> Self {
        Self {
            dir,
            settings,
            runs: Arc::default(),
            pause: Arc::default(),
            has_checked_pod: Arc::default(),
        }
    }

    /// The sandbox whose processes the container is to be among. Without sandboxes, every container
    /// sees all processes anyway.
    async fn processes_to_join(
        &self,
        pod: &Pod,
        spec: &Container,
        manifest: &PodSpec,
    ) -> Result<Option<JoinedNamespaces>, PrepareError> {
        if self.settings.isolation.bubblewrap.is_none() {
            return Ok(None);
        }
        if manifest.share_process_namespace {
            let failed = |error| PrepareError::Sandbox(format!("shareProcessNamespace: {error}"));
            return self
                .shared_processes(pod, manifest)
                .await
                .map(Some)
                .map_err(failed);
        }
        if spec.target.is_empty() {
            return Ok(None);
        }
        let id = self.runs.lock().get(&spec.target).cloned();
        let target = id.and_then(|id| container_id::living_process(&id));
        match target.map(JoinedNamespaces::of) {
            Some(Ok(joined)) => Ok(Some(joined)),
            _ => Err(PrepareError::TargetNotRunning(spec.target.clone())),
        }
    }

    /// The namespaces of the pause sandbox, which is started unless it runs.
    async fn shared_processes(
        &self,
        pod: &Pod,
        manifest: &PodSpec,
    ) -> io::Result<JoinedNamespaces> {
        let mut pause = self.pause.lock().await;
        if let Some(Ok(joined)) = pause.as_ref().map(|init| JoinedNamespaces::of(init.pid)) {
            return Ok(joined);
        }
        let spec = Container {
            name: PAUSE.to_owned(),
            ..Default::default()
        };
        let init = self.start_init(pod, &spec, manifest, None)?;
        init.until_ready().await?;
        JoinedNamespaces::of(pause.insert(init).pid)
    }

    /// Sets up the run's files, and starts its init. It is not async, so that no other process can
    /// be spawned while the descriptors for bubblewrap are open to inheritance.
    fn start_init(
        &self,
        pod: &Pod,
        spec: &Container,
        manifest: &PodSpec,
        joined: Option<JoinedNamespaces>,
    ) -> io::Result<Init> {
        let user = self.settings.isolation.user;
        let mut mounts = Mounts::prepare(
            &self.dir,
            pod,
            spec,
            &self.ownership(),
            &AttachedVolumes::new(),
        )?;
        let homes = self.dir.0.join("work");
        let home = homes.join(&spec.name);
        make_traversable_dir(&homes, user)?;
        make_dir(&home, 0o700, user.into())?;
        let hostname = machine::hostname(pod, manifest);
        let view = match &self.settings.isolation.bubblewrap {
            Some(program) => {
                let own = SandboxParts {
                    hostname: &hostname,
                    joined: joined.as_ref(),
                    home,
                    hosts: self.dir.run(&spec.name).join("hosts"),
                    hostname_file: self.dir.run(&spec.name).join("hostname"),
                };
                self.sandboxed_view(program, pod, spec, &mut mounts, &own)?
            }
            None => self.bare_view(spec, &mounts, home)?,
        };

        let home = view.home.to_string_lossy();
        let root = view.root.to_string_lossy();
        let defaults = [
            ("HOME", &*home),
            ("HOSTNAME", &*hostname),
            ("FARNODE_ROOT", &*root),
        ];
        let template = Spawn {
            env: command::environment(pod, spec, &self.settings.ips, defaults)
                .into_iter()
                .collect(),
            directory: view.working_dir,
            user,
            stop_signal: manifest.stop_signal_of(&spec.name).to_owned(),
            ..Default::default()
        };
        let mut command = view.farnode;
        command.arg(init::SUBCOMMAND).env_clear();
        Init::start(command, template, mounts.termination_log.clone())
    }

    fn sandboxed_view(
        &self,
        program: &Path,
        pod: &Pod,
        spec: &Container,
        mounts: &mut Mounts,
        own: &SandboxParts,
    ) -> io::Result<MachineView> {
        for (path, text) in [
            (&own.hosts, machine::hosts_file(pod, &self.settings.ips)),
            (&own.hostname_file, format!("{}\n", own.hostname)),
        ] {
            write_file(path, text.as_bytes(), 0o644, FileOwner::default())?;
        }

        mounts.follow_var_run();
        mounts.make_mount_points(self.settings.isolation.user)?;
        let working_dir = match spec.working_dir.as_str() {
            "" => bubblewrap::HOME.into(),
            wanted => through_var_run(&absolute(wanted)),
        };
        mounts.make_working_dir(&working_dir, self.settings.isolation.user)?;

        let farnode = bubblewrap::command(program, &self.settings, mounts, own, &working_dir)?;
        Ok(MachineView {
            farnode,
            home: bubblewrap::HOME.into(),
            root: PathBuf::new(),
            working_dir,
        })
    }

    fn bare_view(
        &self,
        spec: &Container,
        mounts: &Mounts,
        home: PathBuf,
    ) -> io::Result<MachineView> {
        let files = BareFiles::make(&self.dir, spec, mounts, self.settings.isolation.user)?;
        Ok(MachineView {
            farnode: Command::new(&self.settings.program),
            working_dir: files.working_dir.unwrap_or_else(|| home.clone()),
            home,
            root: files.root,
        })
    }
}

/// Records an Event for each way in which the pod, as it starts, is not what it asks to be.
fn warn_of_shortfalls(pod: &Pod, manifest: &PodSpec, events: &dyn Events) {
    for port in ports::taken(pod, manifest) {
        let message = format!(
            "Port {port} is already in use. Pods of the process provider share their machine's \
             network, so this pod cannot listen there, and another server will answer its probes"
        );
        events.record(true, "SharedPort", &message);
    }
    // A kubelet would never start such a pod, but this provider has always run it.
    if let Some(Err(why)) = pod.host_names.as_ref().map(resolver::check_length) {
        let message = format!("The pod keeps its short name, since {why}");
        events.record(true, "HostnameTooLong", &message);
    }
}
