//! What can keep a container from starting, without ending it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a run could not be prepared. Its text is the message of the container's waiting state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PrepareError {
    /// What the pod's containers share, such as its network, could not be set up.
    Sandbox(String),
    /// A volume that lies outside the pod's directory cannot be used.
    Mount(String),
    /// The image's name cannot be parsed.
    InvalidImageName {
        /// The name, as the pod gives it.
        image: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The image is absent, and the pod forbids pulling it.
    NeverPull {
        /// The image's name.
        image: String,
    },
    /// The pull failed.
    Pull {
        /// The image's name.
        image: String,
        /// Why it failed.
        cause: String,
    },
    /// What the pod asks for cannot hold for this image.
    Config(String),
    /// The container could not be made.
    Create(String),
    /// The container of this name, whose processes an ephemeral one is to see, does not run.
    TargetNotRunning(String),
}

impl PrepareError {
    /// The reason of the container's waiting state, as a kubelet names it.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Sandbox(_) => "FailedCreatePodSandBox",
            Self::Mount(_) => "FailedMount",
            Self::InvalidImageName { .. } => "InvalidImageName",
            Self::NeverPull { .. } => "ErrImageNeverPull",
            Self::Pull { .. } => "ErrImagePull",
            Self::Config(_) => "CreateContainerConfigError",
            Self::Create(_) | Self::TargetNotRunning(_) => "CreateContainerError",
        }
    }
}

impl fmt::Display for PrepareError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sandbox(cause) => write!(f, "Failed to create pod sandbox: {cause}"),
            Self::InvalidImageName { image, cause } => {
                write!(f, "Failed to parse image name {image:?}: {cause}")
            }
            Self::NeverPull { image } => write!(
                f,
                "Container image {image:?} is not present with pull policy of Never"
            ),
            Self::Pull { image, cause } => write!(f, "Failed to pull image {image:?}: {cause}"),
            Self::TargetNotRunning(name) => write!(f, "its target container {name} is not running"),
            Self::Mount(cause) | Self::Config(cause) | Self::Create(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for PrepareError {}
