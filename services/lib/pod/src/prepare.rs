//! What can keep a container from starting, without ending it.

use std::{
    fmt,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::crash_loop::kubelet_backoff;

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

/// A time for which a container is held back.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    /// When it is over.
    pub until: Instant,
    /// The reason of the container's waiting state.
    pub reason: &'static str,
    /// The message of that state.
    pub message: String,
}

impl PrepareError {
    /// What a container sits out, in order, after so many failures in a row. `base` is the first
    /// back-off.
    pub fn waits(&self, failures: u32, base: Duration, now: Instant) -> Vec<Wait> {
        let failure = |length| Wait {
            until: now + length,
            reason: self.reason(),
            message: self.to_string(),
        };
        let back_off = kubelet_backoff(base).after(failures);
        match self {
            // The failure itself shows for long enough to be seen, and to become an Event.
            Self::Pull { image, .. } => vec![
                failure(base / 3),
                Wait {
                    until: now + back_off,
                    reason: "ImagePullBackOff",
                    message: format!("Back-off pulling image {image:?}: {self}"),
                },
            ],
            // These arise after a pull. The next attempt may pull again, and registries limit
            // how often, so they back off too.
            Self::Config(_) | Self::Create(_) => vec![failure(back_off)],
            _ => vec![failure(base)],
        }
    }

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
