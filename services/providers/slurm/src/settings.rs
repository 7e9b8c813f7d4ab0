//! What the provider hands to each job, as JSON.
//!
//! A job can wait in the queue through an upgrade, so fields may only be added.

use std::{collections::BTreeMap, io, path::PathBuf, time::Duration};

use farnode_pod::{
    PrepareError, command,
    fields::ShippedProvider,
    manifest::{HostPath, PodSpec},
};
use farnode_pod_runner::{
    host_path::{self, ListedPath},
    mounts::{AttachedVolume, AttachedVolumes},
};
use farnode_proto::provider::Container;
use serde::{Deserialize, Serialize};

/// What the provider's flags say about pods.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobSettings {
    /// The farnode binary.
    pub program: PathBuf,
    /// `None` if containers run on the machine itself.
    pub apptainer: Option<PathBuf>,
    pub squeue: PathBuf,
    /// What those two need of the provider's environment, such as `PATH` after a `module load`.
    pub tool_variables: BTreeMap<String, String>,
    pub host_paths: Vec<ListedPath>,
    /// What no hostPath volume may show.
    pub hidden: Vec<PathBuf>,
    pub gpu_resource: String,
    pub heartbeat: Duration,
    pub restart_backoff: Duration,
}

/// Whether an image's name is the path of a SIF file.
pub fn is_file_image(image: &str) -> bool {
    image.starts_with('/')
}

impl JobSettings {
    /// The provider's column in the table of fields.
    pub fn field_decisions(&self) -> ShippedProvider {
        match self.apptainer {
            Some(_) => ShippedProvider::Slurm,
            None => ShippedProvider::BareSlurm,
        }
    }

    /// Opens a path of the machine for a pod.
    pub fn attach(&self, volume: &HostPath) -> io::Result<AttachedVolume> {
        host_path::attach(volume, &self.host_paths, &self.hidden)
    }

    /// Opens the hostPath volumes that the container mounts.
    pub fn attach_volumes(
        &self,
        manifest: &PodSpec,
        spec: &Container,
    ) -> Result<AttachedVolumes, PrepareError> {
        let mut attached = AttachedVolumes::new();
        for mount in &spec.mounts {
            let volume = manifest
                .volumes
                .iter()
                .find(|volume| volume.name == mount.volume);
            let Some(own) = volume.and_then(|volume| volume.host_path.as_ref()) else {
                continue;
            };
            let failed = |error| {
                PrepareError::Mount(format!(
                    "cannot mount the hostPath {:?} (volume {}): {error}",
                    own.path, mount.volume
                ))
            };
            let opened = self.attach(own).map_err(failed)?;
            // The start opens this again. A failure now only has the container wait.
            opened.bind(mount).map_err(failed)?;
            attached.insert(mount.volume.clone(), opened);
        }
        Ok(attached)
    }

    /// Says why a container that is resolved cannot run, if it cannot.
    pub fn check_container(&self, spec: &Container) -> Result<(), String> {
        if self.apptainer.is_none() {
            return command::require_program(spec, "the slurm provider with --runtime none");
        }
        // To Apptainer, a line break begins another mount.
        let mut paths = spec
            .mounts
            .iter()
            .flat_map(|mount| [&mount.path, &mount.sub_path])
            .chain([&spec.termination_message_path]);
        if paths.any(|path| path.contains(char::is_control)) {
            return Err(format!(
                "container {} has a control character in the path of a mount",
                spec.name
            ));
        }
        Ok(())
    }

    /// Fails if a pod names a path of the machine that the operator has not listed.
    pub fn check_paths<'a>(
        &self,
        spec: &'a PodSpec,
        containers: impl Iterator<Item = &'a Container>,
    ) -> Result<(), String> {
        let volumes = spec
            .volumes
            .iter()
            .filter_map(|volume| volume.host_path.as_ref());
        let mut paths: Vec<_> = volumes.map(|volume| ("hostPath", &volume.path)).collect();
        if self.apptainer.is_some() {
            let files = containers.filter(|spec| is_file_image(&spec.image));
            paths.extend(files.map(|spec| ("image", &spec.image)));
        }
        for (kind, path) in paths {
            if host_path::find(&self.host_paths, path).is_none() {
                return Err(format!(
                    "the provider's --host-path does not list the {kind} {path:?}"
                ));
            }
        }
        Ok(())
    }
}
