//! The flags of `farnode provider container`.

use std::{fs, path::PathBuf, time::Duration};

use farnode_core::{duration, names, quantity::Amount};
use farnode_images::{PullSettings, RegistryMirror};
use farnode_pod_runner::machine::Capacity;
use farnode_server::ServerArgs;

use crate::{
    error::ContainerProviderError,
    node::{id_range::IdRange, links::PodRange, network_settings::Forward},
};

/// The flags of `farnode provider container`.
#[derive(Debug, clap::Args)]
pub struct ContainerProviderArgs {
    /// The node's name
    #[arg(long, value_name = "NAME", value_parser = names::node_name)]
    #[arg(required_unless_present_any = ["halt", "wipe"])]
    pub(crate) node: Option<String>,

    /// Where images and pods are kept. Unless --listen is given, it serves on provider.sock there
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: PathBuf,

    /// Serve nothing: end the state directory's pods and their network, as a shutdown of the
    /// machine would
    #[arg(long)]
    pub(crate) halt: bool,

    /// As --halt, and then delete the state directory, some of whose files an ordinary user cannot
    #[arg(long)]
    pub(crate) wipe: bool,

    #[command(flatten)]
    pub(crate) capacity: Capacity,

    /// The runc program
    #[arg(long, value_name = "FILE", default_value = "runc")]
    pub(crate) runc: PathBuf,

    /// The machine's user and group ids that containers get, or none [default: yours in /etc/subuid
    /// and /etc/subgid]
    #[arg(long, value_name = "FIRST:COUNT")]
    pub(crate) id_range: Option<IdRange>,

    /// Let the image `none` stand for this machine's system directories, read-only
    #[arg(long)]
    pub(crate) host_image: bool,

    /// A path that the image `none` never shows. Repeat it for more
    #[arg(long, value_name = "PATH")]
    pub(crate) hide: Vec<PathBuf>,

    /// The first wait between a container's restarts, and between pulls. It doubles up to 30 times
    /// this
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration::period)]
    pub(crate) restart_backoff: Duration,

    #[command(flatten)]
    pub(crate) images: ImageArgs,

    #[command(flatten)]
    pub(crate) network: NetworkArgs,

    #[command(flatten)]
    pub(crate) server: ServerArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Images")]
pub(crate) struct ImageArgs {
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

    /// The most that one image may take, unpacked
    #[arg(long, value_name = "QUANTITY")]
    #[arg(default_value_t = byte_amount(PullSettings::DEFAULT_IMAGE_SIZE_LIMIT))]
    image_size_limit: Amount,

    /// A pull that gets nothing for this long fails
    #[arg(long, value_name = "DURATION", value_parser = duration::period)]
    #[arg(default_value = duration::show(PullSettings::DEFAULT_STALL_TIMEOUT))]
    pull_stall_timeout: Duration,

    /// The time until a pull's first Event of progress. It doubles up to 6 times this
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration::period)]
    pub pull_progress_interval: Duration,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Network")]
pub(crate) struct NetworkArgs {
    /// The pods' addresses. They mean nothing off this node, and should clash with nothing that
    /// pods must reach
    #[arg(long, value_name = "CIDR", default_value = "10.213.0.0/16")]
    pub pod_cidr: PodRange,

    /// The cluster's DNS domain, for pods' full host names
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", value_parser = domain)]
    pub cluster_domain: String,

    /// Whether pods have a way out of the node. auto uses pasta if it works here
    #[arg(long, value_enum, ignore_case = true, default_value_t = Egress::Auto)]
    pub egress: Egress,

    /// The pasta program
    #[arg(long, value_name = "FILE", default_value = "pasta")]
    pub pasta: PathBuf,

    /// Let pods reach HOST:PORT, as this machine dials it, at IP:PORT. Repeat it, or separate by
    /// commas
    #[arg(long, value_name = "IP:PORT=HOST:PORT", value_delimiter = ',')]
    pub forward: Vec<Forward>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Egress {
    Auto,
    Pasta,
    None,
}

/// A count of bytes as a quantity, which the help shows as `20Gi`.
pub(crate) fn byte_amount(bytes: u64) -> Amount {
    bytes.to_string().parse().unwrap_or_default()
}

fn domain(text: &str) -> Result<String, &'static str> {
    let domain = text.trim().trim_end_matches('.').to_ascii_lowercase();
    if names::is_dns_subdomain(&domain) {
        Ok(domain)
    } else {
        Err("expected a domain such as cluster.local")
    }
}

fn registry_host(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let host = text.trim_start_matches("http://").trim_end_matches('/');
    if host.is_empty() || host.contains(['/', '@', ' ']) {
        return Err("expected HOST or HOST:PORT, as an image's name begins");
    }
    Ok(host.to_owned())
}

impl ImageArgs {
    /// All that a pull needs. The authorities' files are read and checked here, since a puller may
    /// run as a user who cannot read them.
    pub fn settings(&self) -> Result<PullSettings, ContainerProviderError> {
        let mut authorities = Vec::new();
        for file in &self.registry_ca_file {
            let unusable = |why: &dyn std::fmt::Display| {
                ContainerProviderError::Setup(format!(
                    "--registry-ca-file {}: {why}",
                    file.display()
                ))
            };
            let pem = fs::read_to_string(file).map_err(|error| unusable(&error))?;
            farnode_images::check_authorities(&pem).map_err(|error| unusable(&error))?;
            authorities.push(pem);
        }

        Ok(PullSettings {
            mirrors: self.registry_mirror.clone(),
            authorities,
            plain_http: self.plain_http_registry.clone(),
            proxy_variables: farnode_images::proxy_variables(),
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
        let command = ImageArgs::augment_args(clap::Command::new("test"));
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
