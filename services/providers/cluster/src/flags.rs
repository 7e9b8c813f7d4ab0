//! The provider's flags.

use std::{path::PathBuf, time::Duration};

use farnode_kube::{
    names::{LABEL_SYNTAX, is_dns_subdomain, is_label_key, is_label_value, node_name},
    non_empty,
    quantity::Amount,
    selector, taints,
};
use farnode_server::{ServerArgs, flags};
use k8s_openapi::api::core::v1::Toleration;
use kube::core::Selector;

#[derive(Debug, clap::Args)]
#[command(mut_arg("listen", |listen| listen.default_value("127.0.0.1:7451")))]
pub struct Args {
    /// The node's name; with --split-by, the beginning of each node's name
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub(crate) node: String,

    /// The remote cluster. Nothing else is ever tried, so that it cannot be the home cluster by accident
    #[arg(long, value_name = "FILE")]
    pub(crate) client_kubeconfig: PathBuf,

    /// Requests a second to the remote API server
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) client_qps: u32,

    /// Requests that may go at once above that rate
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) client_burst: u32,

    /// Keys of pod labels that are left off the remote pods. Separate by commas
    #[arg(long, value_name = "KEYS", value_delimiter = ',', default_value = "pod-group.scheduling.sigs.k8s.io", value_parser = optional_key)]
    pub(crate) ignore_labels: Vec<String>,

    /// Offer one node for each value of this label of the remote's nodes
    #[arg(long, value_name = "LABEL", value_parser = key)]
    pub(crate) split_by: Option<String>,

    /// Offer this fixed quota, for a remote that scales from zero, such as cpu=64,memory=256Gi [pods: 1000]
    #[arg(long, value_name = "RESOURCE=QUANTITY", value_delimiter = ',', value_parser = quota)]
    pub(crate) capacity: Vec<(String, Amount)>,

    /// Use only the remote nodes that this label selector matches
    #[arg(long, value_name = "SELECTOR", default_value = "", hide_default_value = true, value_parser = selector::parse)]
    pub(crate) remote_node_selector: Selector,

    /// Also use remote nodes with this taint. Repeat it, or separate by commas
    #[arg(long, value_name = "KEY[=VALUE][:EFFECT]", value_delimiter = ',', value_parser = toleration)]
    pub(crate) remote_toleration: Vec<Toleration>,

    /// How long a pod may find no remote node before it is handed back
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = flags::period)]
    pub(crate) unschedulable_timeout: Duration,

    /// The remote namespace of a home {namespace}. {cluster} is the beginning of the home cluster's ID
    #[arg(long, value_name = "TEMPLATE", default_value = "{namespace}", value_parser = template)]
    pub(crate) namespace_template: String,

    /// The remote storage class for a home one. Repeat it, or separate by commas [default: the remote's default]
    #[arg(long, value_name = "HOME=REMOTE", value_delimiter = ',', value_parser = classes)]
    pub(crate) storage_class: Vec<(String, String)>,

    /// Serve only the home cluster with this ID, the UID of its kube-system namespace [default: the first to call]
    #[arg(long, value_name = "ID", value_parser = cluster_id)]
    pub(crate) home_cluster: Option<String>,

    /// How long the remote API server may fail before Ping does
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = flags::period)]
    pub(crate) remote_grace: Duration,

    #[command(flatten)]
    pub(crate) server: ServerArgs,
}

fn key(text: &str) -> Result<String, String> {
    Some(text.trim().to_owned())
        .filter(|key| is_label_key(key))
        .ok_or_else(|| format!("a label's key has {LABEL_SYNTAX}, after an optional prefix"))
}

fn optional_key(text: &str) -> Result<String, String> {
    if text.trim().is_empty() {
        Ok(String::new())
    } else {
        key(text)
    }
}

pub fn cluster_id(text: &str) -> Result<String, String> {
    non_empty(text.trim().to_lowercase())
        .filter(|id| is_label_value(id))
        .ok_or_else(|| format!("a cluster's ID has {LABEL_SYNTAX}"))
}

fn quota(text: &str) -> Result<(String, Amount), String> {
    let (name, amount) = text
        .split_once('=')
        .ok_or("expected RESOURCE=QUANTITY, such as cpu=64")?;
    let known = ["cpu", "memory", "pods", "ephemeral-storage"]
        .into_iter()
        .find(|known| known.eq_ignore_ascii_case(name.trim()));
    let name = known.map(str::to_owned).or(key(name)
        .ok()
        .filter(|name| name.contains('/') || name.starts_with("hugepages-")));
    let name = name.ok_or(
        "a resource is cpu, memory, pods, ephemeral-storage, hugepages-SIZE, or has a domain, as nvidia.com/gpu",
    )?;
    Ok((name, amount.parse().map_err(|error| format!("{error}"))?))
}

fn toleration(text: &str) -> Result<Toleration, taints::TaintError> {
    let (pair, effect) = text
        .rsplit_once(':')
        .map_or((text, None), |(pair, effect)| (pair, Some(effect)));
    let taint = taints::parse(&format!("{pair}:{}", effect.unwrap_or("NoSchedule")))?;
    let operator = Some(
        if pair.contains('=') {
            "Equal"
        } else {
            "Exists"
        }
        .to_owned(),
    );
    Ok(Toleration {
        key: Some(taint.key),
        value: taint.value,
        operator,
        effect: effect.and(Some(taint.effect)),
        toleration_seconds: None,
    })
}

fn template(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_lowercase();
    match text
        .replace("{namespace}", "a")
        .replace("{cluster}", "12345678")
    {
        sample if sample.starts_with("kube-") => {
            Err("namespaces that begin with kube- are never used")
        }
        sample if crate::origin::is_namespace(&sample) => Ok(text),
        _ => Err("use at most 63 letters, digits and '-', with {namespace} and {cluster}"),
    }
}

fn classes(text: &str) -> Result<(String, String), &'static str> {
    let pair = text
        .split_once('=')
        .map(|(home, remote)| (home.trim().to_lowercase(), remote.trim().to_lowercase()));
    pair.filter(|(home, remote)| is_dns_subdomain(home) && is_dns_subdomain(remote))
        .ok_or("expected HOME=REMOTE, the names of two storage classes")
}

#[cfg(test)]
pub fn try_parse(flags: &[&str]) -> Result<Args, clap::Error> {
    use clap::{Args as _, FromArgMatches};
    let line = ["cluster", "--node=far", "--client-kubeconfig=file"]
        .iter()
        .chain(flags);
    Args::from_arg_matches(
        &Args::augment_args(clap::Command::new("cluster")).try_get_matches_from(line)?,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_parse_as_typed_and_faults_are_named() {
        let args = try_parse(&[
            "--capacity=CPU=4, nvidia.com/gpu = 2",
            "--remote-toleration=a, b=c:noexecute",
            "--ignore-labels=a, ,b",
        ])
        .unwrap();
        assert_eq!(
            args.capacity,
            [
                ("cpu".into(), "4".parse().unwrap()),
                ("nvidia.com/gpu".into(), "2".parse().unwrap())
            ]
        );
        let shown: Vec<_> = args
            .remote_toleration
            .iter()
            .map(|one| (one.operator.as_deref().unwrap(), one.effect.as_deref()))
            .collect();
        assert_eq!(shown, [("Exists", None), ("Equal", Some("NoExecute"))]);
        for (flag, words) in [
            ("--capacity=cpus=4", "a resource is"),
            ("--capacity=memory=8GB", "not a quantity"),
            ("--namespace-template=kube-{namespace}", "kube-"),
            ("--namespace-template={name}", "{namespace}"),
            ("--storage-class=fast", "HOME=REMOTE"),
        ] {
            assert!(
                try_parse(&[flag]).unwrap_err().to_string().contains(words),
                "{flag}"
            );
        }
    }
}
