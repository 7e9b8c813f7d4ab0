//! The flags that become [`PullSettings`].

use std::{fs, path::PathBuf, time::Duration};

use farnode_core::{duration, quantity::Amount};

use super::settings::{PullSettings, RegistryMirror, check_authorities, proxy_variables};
use crate::error::ImageError;

/// How a provider pulls images, and how many it keeps.
#[derive(Debug, clap::Args)]
pub struct PullArgs {
    /// Pull a registry's images from another, as in docker.io=mirror.lan:5000. Repeat it, or
    /// separate by commas
    #[arg(long, value_name = "HOST=HOST:PORT", value_delimiter = ',')]
    registry_mirror: Vec<RegistryMirror>,

    /// Authorities to trust for registries, besides the machine's, as PEM. Repeat it for more
    #[arg(long, value_name = "FILE")]
    registry_ca_file: Vec<PathBuf>,

    /// A registry beyond loopback that is spoken to without TLS. Repeat it, or separate by commas
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = registry_host)]
    plain_http_registry: Vec<String>,

    /// Above this size, pulled images that no pod uses are removed, the least recently used first
    #[arg(long, value_name = "QUANTITY")]
    #[arg(default_value_t = byte_amount(PullSettings::DEFAULT_STORE_LIMIT))]
    image_store_limit: Amount,

    /// The most that one image may take: unpacked, or on Slurm compressed
    #[arg(long, value_name = "QUANTITY")]
    #[arg(default_value_t = byte_amount(PullSettings::DEFAULT_IMAGE_SIZE_LIMIT))]
    image_size_limit: Amount,

    /// A pull that gets nothing for this long fails
    #[arg(long, value_name = "DURATION", value_parser = duration::period)]
    #[arg(default_value = duration::show(PullSettings::DEFAULT_STALL_TIMEOUT))]
    pull_stall_timeout: Duration,
}

/// A count of bytes as a quantity, which the help shows as `20Gi`.
pub fn byte_amount(bytes: u64) -> Amount {
    bytes.to_string().parse().unwrap_or_default()
}

fn registry_host(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let host = text.trim_start_matches("http://").trim_end_matches('/');
    if host.is_empty() || host.contains(['/', '@', ' ']) {
        return Err("expected HOST or HOST:PORT, as an image's name begins");
    }
    Ok(host.to_owned())
}

impl PullArgs {
    /// All that a pull needs. The authorities' files are read and checked here, since a puller may
    /// run as a user who cannot read them.
    pub fn settings(&self) -> Result<PullSettings, ImageError> {
        let mut authorities = Vec::new();
        for file in &self.registry_ca_file {
            let unusable = |why: &dyn std::fmt::Display| {
                ImageError::new(format!("--registry-ca-file {}: {why}", file.display()))
            };
            let pem = fs::read_to_string(file).map_err(|error| unusable(&error))?;
            check_authorities(&pem).map_err(|error| unusable(&error))?;
            authorities.push(pem);
        }

        Ok(PullSettings {
            mirrors: self.registry_mirror.clone(),
            authorities,
            plain_http: self.plain_http_registry.clone(),
            proxy_variables: proxy_variables(),
            stall_timeout: self.pull_stall_timeout,
            image_size_limit: self.image_size_limit.whole(),
            store_limit: self.image_store_limit.whole(),
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::Args as _;

    use super::*;

    #[test]
    fn the_image_stores_defaults_are_shown_as_people_write_them() {
        let command = PullArgs::augment_args(clap::Command::new("test"));
        for (id, expected) in [
            ("image_store_limit", "20Gi"),
            ("image_size_limit", "32Gi"),
            ("pull_stall_timeout", "1m"),
        ] {
            let flag = command.get_arguments().find(|flag| flag.get_id() == id);
            assert_eq!(flag.unwrap().get_default_values(), [expected]);
        }
    }
}
