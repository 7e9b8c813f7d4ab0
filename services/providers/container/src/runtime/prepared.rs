//! Prepares one run of a container, and then starts it.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use farnode_images::{Image, ImageConfig};
use farnode_pod::{
    PrepareError, command,
    identity::{Identity, ImageUsers},
    manifest::{PodSpec, SecurityContext},
};
use farnode_pod_runner::{
    mounts::{AttachedVolumes, Mounts, absolute},
    runtime::{Prepared, Started},
    stdio::Wiring,
    stop_signal,
};
use farnode_proto::provider::{Container, Pod};
use farnode_provider_kit::async_trait;
use jiff::Timestamp;
use rustix::process::Signal;

use super::{
    bundle::{Bundle, read_in_root},
    config::{BindMount, OciConfig},
    container::RunningContainer,
    context::RuncPodContext,
    devices, host_image,
    pod_sandbox::{ETC_FILES, PodSandbox},
    processes::ContainerProcesses,
    runc::Runc,
};
use crate::{devices::cdi::ContainerEdits, error::ActionContext};

/// What is gathered for a run, before its root file system is made.
pub struct RunParts {
    /// The pod's spec in the revision that has the container.
    pub manifest: PodSpec,
    /// `None` for the host image.
    pub image: Option<Arc<Image>>,
    pub volumes: AttachedVolumes,
    /// The PID namespace that it joins, if any.
    pub joined_processes: Option<File>,
}

/// A run that has its image, its root file system and its user, and has yet to start.
pub struct PreparedRun {
    context: Arc<RuncPodContext>,
    sandbox: Arc<PodSandbox>,
    /// `None` for the host image.
    image: Option<Arc<Image>>,
    volumes: AttachedVolumes,
    /// What the image says about running it.
    defaults: ImageConfig,
    /// The container's ID for runc, which is unique on the machine.
    id: String,
    bundle: Bundle,
    identity: Identity,
    security: SecurityContext,
    stop_signal: Signal,
    joined_processes: Option<File>,
}

impl PreparedRun {
    /// Mounts the run's root file system. It fails if the container has no command, or has a stop
    /// signal or a user that cannot be used.
    pub fn new(
        context: Arc<RuncPodContext>,
        sandbox: Arc<PodSandbox>,
        parts: RunParts,
        pod: &Pod,
        spec: &Container,
    ) -> Result<Self, PrepareError> {
        let RunParts {
            manifest,
            image,
            volumes,
            joined_processes,
        } = parts;
        let defaults = image
            .as_ref()
            .map(|image| image.config.clone())
            .unwrap_or_default();
        if command::command_line(pod, spec, &[], &defaults.entrypoint, &defaults.cmd).is_empty() {
            return Err(PrepareError::Create(
                "no command specified, by the container or by its image".to_owned(),
            ));
        }
        let stop_signal = choose_stop_signal(manifest.stop_signal_of(&spec.name), &defaults)?;

        let run = format!("{}-{:x}", spec.name, Timestamp::now().as_nanosecond());
        let layers = image.as_ref().map_or(&[][..], |image| &image.layers);
        let bundle = Bundle::create(sandbox.dir.join(&run), layers).map_err(|error| {
            PrepareError::Create(format!("cannot make the container's root: {error}"))
        })?;

        let root = if image.is_some() {
            bundle.root()
        } else {
            PathBuf::from("/")
        };
        let security = manifest.security_of(&spec.name);
        let identity = identify(&context, &security, &root, &defaults.user)?;
        let id = format!("{}-{run}", pod.uid);
        Ok(Self {
            context,
            sandbox,
            image,
            volumes,
            defaults,
            id,
            bundle,
            identity,
            security,
            stop_signal,
            joined_processes,
        })
    }

    /// The pod's volumes, with its /dev/shm and its files in /etc.
    fn mounts(&self, pod: &Pod, spec: &Container, root_is_writable: bool) -> io::Result<Mounts> {
        let mut mounts = Mounts::prepare(
            &self.context.dir,
            pod,
            spec,
            &self.context.ownership(),
            &self.volumes,
        )?;
        mounts.add_default(self.sandbox.dir.join("shm"), "/dev/shm".into(), true)?;
        for name in ETC_FILES {
            let target = Path::new("/etc").join(name);
            mounts.add_default(self.sandbox.dir.join(name), target, root_is_writable)?;
        }
        mounts.make_mount_points(None)?;
        Ok(mounts)
    }

    /// All that the container mounts, outer ones first.
    fn binds(
        &self,
        mounts: &Mounts,
        edits: &ContainerEdits,
        working_dir: &Path,
    ) -> io::Result<Vec<BindMount>> {
        // The image's volumes come first, so that they hide nothing of the pod's.
        let mut binds = self.image_volumes(mounts)?;
        for (index, bind) in mounts.binds.iter().enumerate() {
            binds.push(BindMount {
                source: self.bundle.pin(index, &bind.handle)?,
                target: bind.target.clone(),
                writable: bind.writable,
            });
        }
        binds.extend(devices::binds(edits));
        if self.image.is_some() {
            return Ok(binds);
        }

        let mut all = self.host_image_binds(&binds, working_dir)?;
        all.extend(binds);
        Ok(all)
    }

    /// A mount for each `VOLUME` of the image that none of the pod's mounts replaces.
    fn image_volumes(&self, mounts: &Mounts) -> io::Result<Vec<BindMount>> {
        let mut binds = Vec::new();
        for (index, path) in self.defaults.volumes.keys().enumerate() {
            let target = absolute(path);
            let is_replaced = mounts
                .binds
                .iter()
                .any(|own| target.starts_with(&own.target));
            let is_root = target.parent().is_none();
            if is_replaced || is_root {
                continue;
            }

            // The pod's mounts take the lower numbers in the bundle.
            let source = self
                .bundle
                .image_volume(mounts.binds.len() + index, &target)
                .cannot(format_args!("make the image's volume {path:?}"))?;
            binds.push(BindMount {
                source,
                target,
                writable: true,
            });
        }
        Ok(binds)
    }

    /// Lays out the host image around the container's `own` mounts, and returns the image's.
    fn host_image_binds(
        &self,
        own: &[BindMount],
        working_dir: &Path,
    ) -> io::Result<Vec<BindMount>> {
        let mut own_paths: Vec<_> = own.iter().map(|bind| bind.target.clone()).collect();
        own_paths.push(working_dir.to_owned());
        let hidden = &self.context.settings.hidden;
        let system_paths = host_image::lay_out(&self.bundle.root(), &own_paths, hidden)?;

        let read_only = |path: PathBuf| BindMount {
            source: path.clone(),
            target: path,
            writable: false,
        };
        Ok(system_paths.into_iter().map(read_only).collect())
    }
}

/// The container's own stop signal, or else its image's, or else SIGTERM.
fn choose_stop_signal(own: &str, defaults: &ImageConfig) -> Result<Signal, PrepareError> {
    let name = if own.is_empty() {
        &defaults.stop_signal
    } else {
        own
    };
    stop_signal::parse(name)
        .ok_or_else(|| PrepareError::Create(format!("the stop signal {name:?} is not a signal")))
}

/// Who the container runs as. It fails if the node lacks any of those ids.
fn identify(
    context: &RuncPodContext,
    security: &SecurityContext,
    root: &Path,
    image_user: &str,
) -> Result<Identity, PrepareError> {
    let users = ImageUsers {
        user: image_user,
        passwd: &read_in_root(root, "etc/passwd"),
        group: &read_in_root(root, "etc/group"),
    };
    let mut identity = Identity::resolve(security, &users)?;

    let Identity { uid, gid, .. } = identity;
    if !context.has_id_range() {
        if uid != 0 || gid != 0 {
            return Err(PrepareError::Config(format!(
                "cannot run as {uid}:{gid}, since this node has no range of subordinate ids; its \
                 user needs the uidmap package, and a line in /etc/subuid and /etc/subgid"
            )));
        }
        identity.groups.clear();
    }

    let highest = context.settings.highest_id;
    let mut ids = identity.groups.iter().copied().chain([uid]);
    if let Some(id) = ids.find(|id| *id > highest) {
        return Err(PrepareError::Config(format!(
            "cannot run with the user or group {id}, since this node's subordinate ids end at \
             {highest}; see --id-range"
        )));
    }
    Ok(identity)
}

#[async_trait]
impl Prepared for PreparedRun {
    fn image_id(&self) -> String {
        self.image
            .as_ref()
            .map(|image| image.reference.clone())
            .unwrap_or_default()
    }

    async fn start(self: Box<Self>, pod: &Pod, spec: &Container) -> io::Result<Started> {
        let mounts = self.mounts(pod, spec, !self.security.read_only_root_filesystem)?;
        let working_dir = match spec.working_dir.as_str() {
            "" => absolute(&self.defaults.working_dir),
            own => absolute(own),
        };

        let ips = [self.sandbox.ip.to_string()];
        let image_env = self
            .defaults
            .env
            .iter()
            .filter_map(|variable| variable.split_once('='));
        let default_env = image_env.chain([("HOSTNAME", self.sandbox.hostname.as_str())]);
        let words = command::command_line(
            pod,
            spec,
            &ips,
            &self.defaults.entrypoint,
            &self.defaults.cmd,
        );
        let edits = self
            .sandbox
            .devices
            .get(&spec.name)
            .cloned()
            .unwrap_or_default();
        let has_joined = self.joined_processes.is_some();
        let root_device = self.bundle.root().metadata()?.dev();
        let mut config = OciConfig {
            env: command::environment(pod, spec, &ips, default_env),
            binds: self.binds(&mounts, &edits, &working_dir)?,
            identity: self.identity,
            has_id_range: self.context.has_id_range(),
            network: self.sandbox.network.as_raw_fd(),
            joined_processes: self.joined_processes,
            security: self.security,
            working_dir,
            hooks: Vec::new(),
        };
        config.add_devices(edits, self.context.settings.highest_id);

        let container_id = format!("runc://{}", self.id);
        let runc = Runc::new(self.context.clone(), self.id, self.bundle, config);
        let wiring = Wiring {
            stdin: spec.stdin,
            terminal: spec.tty,
        };
        let (init, streams) = runc.run(&words, wiring).await?;
        let processes = ContainerProcesses {
            init: init.clone(),
            execs: Default::default(),
            root_device,
            has_joined,
            was_out_of_memory: false.into(),
        };
        let sandbox =
            RunningContainer::new(self.context, spec, runc, processes, mounts.termination_log);
        Ok(Started {
            container_id,
            sandbox: Box::new(sandbox),
            process: init.into_process(streams, self.stop_signal),
        })
    }
}
