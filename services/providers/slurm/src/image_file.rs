//! A SIF file, and the command that a container runs in it.

use std::path::PathBuf;

use farnode_images::ImageConfig;
use farnode_pod::{PrepareError, command};
use farnode_proto::provider::{Container, Pod};
use serde::{Deserialize, Serialize};

/// What `apptainer run` would run.
const RUN_SCRIPT: &str = "/.singularity.d/runscript";

/// An image that a job can run.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ImageFile {
    pub path: PathBuf,
    /// `REPOSITORY@DIGEST`. Empty for a pod's own SIF file.
    pub reference: String,
    /// `None` for a pod's own SIF file, which has its defaults inside.
    pub config: Option<ImageConfig>,
}

impl ImageFile {
    /// The program and its arguments, by Kubernetes' rules. The entry point of a pod's own SIF file
    /// is its run script.
    pub fn command_line(&self, pod: &Pod, spec: &Container, ips: &[String]) -> Vec<String> {
        match &self.config {
            Some(config) => command::command_line(pod, spec, ips, &config.entrypoint, &config.cmd),
            None => command::command_line(pod, spec, ips, &[RUN_SCRIPT.to_owned()], &[]),
        }
    }

    /// Fails if there is no program to run.
    pub fn check_command(&self, pod: &Pod, spec: &Container) -> Result<(), PrepareError> {
        if self.command_line(pod, spec, &[]).is_empty() {
            let why = format!(
                "no command specified: neither the container {} nor its image has one",
                spec.name
            );
            return Err(PrepareError::Create(why));
        }
        Ok(())
    }
}
