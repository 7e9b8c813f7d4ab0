//! Which platforms this machine runs.

use std::fmt;

use farnode_core::names::go_architecture;
use serde::Deserialize;

use crate::json::null_as_default;

/// A platform, by Go's names for it, such as `linux/arm64/v8`. An empty field was not stated.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    #[serde(deserialize_with = "null_as_default")]
    pub os: String,
    #[serde(deserialize_with = "null_as_default")]
    pub architecture: String,
    #[serde(deserialize_with = "null_as_default")]
    pub variant: String,
}

impl Platform {
    pub fn of_this_machine() -> Self {
        Self {
            os: "linux".to_owned(),
            architecture: go_architecture(std::env::consts::ARCH).to_owned(),
            variant: String::new(),
        }
    }

    pub fn is_stated(&self) -> bool {
        !self.architecture.is_empty()
    }

    /// Whether the system and the architecture are this machine's, or are not stated. The variant
    /// is not checked.
    pub fn may_run_here(&self) -> bool {
        let machine = Self::of_this_machine();
        let architecture = go_architecture(&self.architecture);
        (self.os.is_empty() || self.os == machine.os)
            && (architecture.is_empty() || architecture == machine.architecture)
    }

    /// How well the platform suits this machine, where 0 is best. `None` if it cannot run here.
    pub fn rank(&self) -> Option<usize> {
        if !self.may_run_here() {
            return None;
        }
        if !self.is_stated() {
            return Some(usize::MAX);
        }
        variants().iter().position(|known| *known == self.variant)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.os, self.architecture)?;
        if !self.variant.is_empty() {
            write!(formatter, "/{}", self.variant)?;
        }
        Ok(())
    }
}

/// The variants that run here. The baseline comes first, since it is what containerd takes.
#[cfg(target_arch = "x86_64")]
fn variants() -> &'static [&'static str] {
    use std::arch::is_x86_feature_detected as has;

    if has!("avx2") && has!("bmi2") && has!("fma") && has!("movbe") {
        &["", "v1", "v3", "v2"]
    } else if has!("sse4.2") && has!("popcnt") {
        &["", "v1", "v2"]
    } else {
        &["", "v1"]
    }
}

/// The variants that run here, the best first.
#[cfg(not(target_arch = "x86_64"))]
fn variants() -> &'static [&'static str] {
    match std::env::consts::ARCH {
        "aarch64" => &["", "v8", "v8.0", "8"],
        "arm" => &["v7", "", "v6", "v5"],
        _ => &[""],
    }
}
