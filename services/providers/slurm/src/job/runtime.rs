//! Starts a job's containers, under Apptainer or on the machine itself.

use std::{env, io, os::unix::fs::symlink, path::Path, sync::Arc};

use farnode_pod::{
    PrepareError, command,
    fields::FieldUsage,
    manifest::{PodSpec, spec_json},
};
use farnode_pod_runner::{
    Runtime,
    bare::BareFiles,
    files,
    init::{ContainerSetup, Init, Spawn},
    machine::{self, ProcessTree},
    mounts::{AttachedVolumes, Mounts},
    runtime::{Events, Prepared, Process, Sandbox, Started},
    state::PodDir,
    stdio::Wiring,
    volumes::Ownership,
};
use farnode_proto::provider::{Container, Pod, Usage};
use farnode_provider_kit::async_trait;
use tokio::{process::Command, time::sleep};

use super::{
    apptainer::{self, ApptainerRun},
    variables,
};
use crate::{
    core::listing::JobId,
    image_file::ImageFile,
    records::{IMAGES_FILE, PodImageFiles, READ_INTERVAL, read_json},
    scratch::ScratchDir,
    settings::JobSettings,
    subprocess::SUBCOMMAND,
};

/// A job's directories on its compute node, which go with it.
pub struct JobScratch {
    pub on_disk: ScratchDir,
    in_memory: ScratchDir,
}

impl JobScratch {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            on_disk: ScratchDir::new(&env::temp_dir())?,
            in_memory: ScratchDir::new("/dev/shm".as_ref())?,
        })
    }
}

/// The runtime of one pod.
#[derive(Clone)]
pub struct JobRuntime {
    pub job: JobId,
    pub dir: PodDir,
    pub settings: Arc<JobSettings>,
    pub scratch: Arc<JobScratch>,
    ips: Vec<String>,
}

/// A run that has yet to start.
struct PreparedJobRun {
    runtime: JobRuntime,
    manifest: PodSpec,
    attached: AttachedVolumes,
    /// `None` without Apptainer.
    image: Option<ImageFile>,
}

/// How a run is started.
struct RunLaunch {
    /// Runs the init, once it has that subcommand.
    farnode: Command,
    /// What the runtime sets, before the job's variables and the container's own.
    defaults: Vec<(String, String)>,
    words: Vec<String>,
    template: Spawn,
    setup: ContainerSetup,
}

impl JobRuntime {
    pub fn new(
        job: JobId,
        dir: PodDir,
        settings: JobSettings,
        scratch: JobScratch,
    ) -> io::Result<Self> {
        // The supervisor keeps an emptyDir that it finds, so a link can put one into memory.
        let (pod, _) = dir.read_pod()?;
        let volumes = PodSpec::of(&pod).unwrap_or_default().volumes;
        files::private_dir(&dir.volumes())?;
        for volume in pod.volumes.iter().map(|volume| &volume.name) {
            if volumes
                .iter()
                .any(|spec| spec.name == *volume && spec.is_in_memory())
            {
                let own = scratch.in_memory.path.join("volumes").join(volume);
                files::private_dir(&own)?;
                symlink(own, dir.volumes().join(volume))?;
            }
        }
        Ok(Self {
            job,
            dir,
            settings: settings.into(),
            scratch: scratch.into(),
            ips: Vec::from_iter(machine::own_ip().map(|ip| ip.to_string())),
        })
    }

    /// Waits until the provider has tried to get the container's image. It has those of the first
    /// revision before it submits the job.
    async fn image_of(&self, spec: &Container) -> Result<ImageFile, PrepareError> {
        loop {
            let files: Option<PodImageFiles> = read_json(&self.dir.0.join(IMAGES_FILE))
                .map_err(|error| PrepareError::Create(error.to_string()))?;
            match files.unwrap_or_default().remove(&spec.name) {
                Some(outcome) if outcome.image == spec.image => {
                    // The provider fetches a file again that somebody has deleted.
                    let file = outcome.file?;
                    if file.path.exists() || file.config.is_none() {
                        return Ok(file);
                    }
                }
                _ => {}
            }
            sleep(READ_INTERVAL).await;
        }
    }

    fn bare_launch(&self, pod: &Pod, spec: &Container, mounts: &Mounts) -> io::Result<RunLaunch> {
        let home = self.dir.0.join("work").join(&spec.name);
        files::private_dir(&home)?;
        let own = BareFiles::make(&self.dir, spec, mounts, None)?;
        let mut defaults = vec![
            ("HOME".to_owned(), home.to_string_lossy().into_owned()),
            (
                "FARNODE_ROOT".to_owned(),
                own.root.to_string_lossy().into_owned(),
            ),
        ];
        for name in ["TMPDIR", "SLURM_CONF"] {
            defaults.extend(env::var(name).map(|value| (name.to_owned(), value)));
        }
        let mut farnode = Command::new(&self.settings.program);
        farnode.env_clear();
        Ok(RunLaunch {
            farnode,
            defaults,
            words: command::command_line(pod, spec, &self.ips, &[], &[]),
            template: Spawn {
                directory: own.working_dir.unwrap_or(home),
                ..Default::default()
            },
            setup: ContainerSetup::default(),
        })
    }
}

#[async_trait]
impl Runtime for JobRuntime {
    async fn prepare(
        &self,
        pod: &Pod,
        spec: &Container,
        _events: &dyn Events,
    ) -> Result<Box<dyn Prepared>, PrepareError> {
        let mut image = None;
        if self.settings.apptainer.is_some() {
            let file = self.image_of(spec).await?;
            file.check_command(pod, spec)?;
            image = Some(file);
        }
        let manifest = PodSpec::of(pod).unwrap_or_default();
        Ok(Box::new(PreparedJobRun {
            attached: self.settings.attach_volumes(&manifest, spec)?,
            runtime: self.clone(),
            manifest,
            image,
        }))
    }

    fn admit_ephemeral(&self, pod: &Pod, spec: &Container) -> Result<(), String> {
        FieldUsage::of_ephemeral(&spec_json(pod), &spec.name)
            .admit_to(self.settings.field_decisions())?;
        self.settings.check_container(spec)
    }

    fn ips(&self) -> Vec<String> {
        self.ips.clone()
    }

    fn ownership(&self) -> Ownership {
        Ownership::default()
    }
}

impl PreparedJobRun {
    fn apptainer_launch(
        &self,
        image: &ImageFile,
        pod: &Pod,
        spec: &Container,
        mounts: &mut Mounts,
    ) -> io::Result<RunLaunch> {
        let runtime = &self.runtime;
        let run = ApptainerRun {
            settings: &runtime.settings,
            image,
            scratch: runtime.scratch.on_disk.path.join(&spec.name),
            shared_memory: runtime.scratch.in_memory.path.join("shm"),
            hostname: machine::hostname(pod, &self.manifest),
            hosts_file: machine::hosts_file(pod, &runtime.ips),
            has_gpus: variables::gpus_of(spec, &runtime.settings.gpu_resource) > 0,
            is_read_only: self
                .manifest
                .security_of(&spec.name)
                .read_only_root_filesystem,
        };
        let directory = run.working_dir(spec);
        let (farnode, mut setup) = run.command(mounts)?;
        setup.directory = Some(directory.clone());
        let config = image.config.as_ref();
        Ok(RunLaunch {
            farnode,
            defaults: run.default_variables(),
            words: image.command_line(pod, spec, &runtime.ips),
            template: Spawn {
                directory,
                // Apptainer gives the init the variables of a pod's own SIF file.
                inherits_env: config.is_none(),
                stop_signal: config
                    .map(|config| config.stop_signal.clone())
                    .unwrap_or_default(),
                ..Default::default()
            },
            setup,
        })
    }
}

#[async_trait]
impl Prepared for PreparedJobRun {
    fn image_id(&self) -> String {
        self.image
            .as_ref()
            .map(|image| image.reference.clone())
            .unwrap_or_default()
    }

    async fn start(self: Box<Self>, pod: &Pod, spec: &Container) -> io::Result<Started> {
        let runtime = &self.runtime;
        let mut mounts = Mounts::prepare(
            &runtime.dir,
            pod,
            spec,
            &Ownership::default(),
            &self.attached,
        )?;
        let RunLaunch {
            mut farnode,
            mut defaults,
            words,
            mut template,
            setup,
        } = match &self.image {
            Some(image) => self.apptainer_launch(image, pod, spec, &mut mounts)?,
            None => runtime.bare_launch(pod, spec, &mounts)?,
        };

        defaults.push((
            "HOSTNAME".to_owned(),
            machine::hostname(pod, &self.manifest),
        ));
        let gpu_resource = &runtime.settings.gpu_resource;
        defaults.extend(variables::for_container(pod, spec, gpu_resource, |name| {
            env::var(name).ok()
        }));
        let defaults = defaults.iter().map(|(name, value)| (&**name, &**value));
        let mut env = command::environment(pod, spec, &runtime.ips, defaults);
        if template.inherits_env && !spec.env.iter().any(|variable| variable.name == "PATH") {
            env.remove("PATH");
        }
        if self.image.is_some() && variables::gpus_of(spec, gpu_resource) > 0 {
            apptainer::add_driver_libraries(&mut env, template.inherits_env);
        }
        template.env = env.into_iter().collect();
        match self.manifest.stop_signal_of(&spec.name) {
            "" => {}
            own => template.stop_signal = own.to_owned(),
        }

        farnode.args([SUBCOMMAND, "init"]);
        let init = Init::start(farnode, template, mounts.termination_log.clone())?;
        let wiring = Wiring {
            stdin: spec.stdin,
            terminal: spec.tty,
        };
        let (process, _) = init.start_command(words, wiring, setup).await?;
        Ok(Started {
            container_id: format!("slurm://{}/{}-{}", runtime.job, spec.name, init.pid),
            sandbox: Box::new(MeasuredInit(init)),
            process,
        })
    }
}

/// An init whose processes the supervisor measures, since the provider is on another machine.
struct MeasuredInit(Init);

#[async_trait]
impl Sandbox for MeasuredInit {
    async fn exec(&self, command: Vec<String>, wiring: Wiring) -> io::Result<Process> {
        self.0.exec(command, wiring).await
    }

    async fn close(&self) {
        self.0.close().await;
    }

    fn termination_log(&self) -> &Path {
        self.0.termination_log()
    }

    fn usage(&self) -> Option<Usage> {
        let tree = ProcessTree::read();
        Some(tree.usage_of_container(tree.get(self.0.pid)?))
    }
}
