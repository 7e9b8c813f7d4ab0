//! What `status` and `uninstall` read from the API server.

use std::{fmt::Debug, time::Duration};

use farnode_kube::{ApiError, KubeArgs, election, keys, report::Report};
use jiff::Timestamp;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

pub async fn connect(args: &KubeArgs) -> anyhow::Result<Client> {
    // A disruption budget answers 429, which is news and not something to sit out.
    Ok(args.client(&args.cluster().await?.without_retries())?)
}

/// In every namespace.
pub async fn list<K>(client: &Client, labels: &str, fields: &str) -> Result<Vec<K>, ApiError>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let (mut params, mut all) = (
        ListParams::default()
            .labels(labels)
            .fields(fields)
            .limit(500),
        Vec::new(),
    );
    loop {
        let page = Api::<K>::all(client.clone()).list(&params).await?;
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

pub fn provider_of(node: &Node) -> &str {
    node.labels().get(keys::PROVIDER).map_or("", String::as_str)
}

pub fn full_name(object: &impl ResourceExt) -> String {
    format!(
        "{}/{}",
        object.namespace().unwrap_or_default(),
        object.name_any()
    )
}

pub fn since(time: Timestamp) -> Duration {
    Duration::from_secs(
        Timestamp::now()
            .duration_since(time)
            .as_secs()
            .try_into()
            .unwrap_or_default(),
    )
}

pub fn age(lease: &Lease) -> Option<Duration> {
    Some(since(lease.spec.as_ref()?.renew_time.as_ref()?.0))
}

pub fn is_live(lease: &Lease) -> bool {
    election::holder(lease).is_some()
        && age(lease).is_some_and(|age| age <= election::duration(lease))
}

/// The Lease of one service's election.
pub struct Leader {
    pub service: String,
    pub lease: Lease,
    pub report: Report,
}

pub async fn leaders(client: &Client) -> Result<Vec<Leader>, ApiError> {
    let leader = |lease: Lease| Leader {
        service: lease.labels()[keys::SERVICE].clone(),
        report: Report::on(&lease),
        lease,
    };
    Ok(list(client, keys::SERVICE, "")
        .await?
        .into_iter()
        .map(leader)
        .collect())
}
