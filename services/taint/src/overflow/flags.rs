//! Overflow's flags.

use std::time::Duration;

use farnode_core::{
    duration,
    names::{LABEL_SYNTAX, is_dns_label, is_dns_subdomain, is_label_value},
};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Overflow")]
pub struct OverflowArgs {
    /// Let pods that find no room go to providers, in namespaces with the label
    /// farnode.dev/overflow=enabled
    #[arg(long, requires_if("true", "overflow_provider"))]
    pub overflow: bool,

    /// A provider that pods may overflow to, and that is then given their Secrets. Repeat it, the
    /// preferred one first
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = provider_name)]
    pub overflow_provider: Vec<String>,

    /// How long a provider is passed over after it has handed a pod back or turned NotReady, and
    /// how long a replica waits after a move home has failed. Each repeat doubles it, up to 64
    /// times its length
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration::period)]
    pub overflow_backoff: Duration,

    /// Where the placeholder pods are made that find room at home [default: this service's
    /// namespace]
    #[arg(long, value_name = "NAME", value_parser = namespace_name)]
    pub placeholder_namespace: Option<String>,

    /// The placeholders' PriorityClass. It is created if it is missing
    #[arg(long, value_name = "NAME", default_value = "farnode-placeholder")]
    #[arg(value_parser = object_name)]
    pub placeholder_class: String,

    /// The placeholders' service account, of which they get no token
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = object_name)]
    pub placeholder_account: String,
}

impl OverflowArgs {
    /// The providers in their order, without repeats.
    pub fn providers(&self) -> Vec<String> {
        let mut providers = Vec::new();
        for name in &self.overflow_provider {
            if !providers.contains(name) {
                providers.push(name.clone());
            }
        }
        providers
    }
}

fn provider_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    if name.is_empty() || !is_label_value(name) {
        return Err(format!("give a provider's name alone: {LABEL_SYNTAX}"));
    }
    Ok(name.to_owned())
}

fn namespace_name(text: &str) -> Result<String, &'static str> {
    if !is_dns_label(text) {
        return Err("a namespace's name has at most 63 lower-case letters, digits or '-'");
    }
    Ok(text.to_owned())
}

fn object_name(text: &str) -> Result<String, &'static str> {
    if !is_dns_subdomain(text) {
        return Err("a name has lower-case letters, digits, '-' or '.'");
    }
    Ok(text.to_owned())
}
