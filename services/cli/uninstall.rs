//! `farnode uninstall`: takes farnode out of a cluster while its services still run. Safe to interrupt and repeat.

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use anyhow::{Context, bail};
use farnode_kube::{ApiError, KubeArgs, keys, names::is_label_value, patch, pods};
use farnode_server::{flags, text::say};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    coordination::v1::Lease,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, EvictParams, PatchParams, Preconditions},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};

use crate::cluster::{self, full_name, list};

const POLL: Duration = Duration::from_millis(500);

/// How long a running taint service gets to restore a DaemonSet by itself, which is how it learns to leave it alone.
const TAINT_WAIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Remove only this provider's nodes and finalizers, and leave DaemonSets as they are
    #[arg(long, value_name = "NAME", value_parser = provider_name)]
    provider: Option<String>,

    /// Print what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// How long to wait for pods, and for the providers' copies of objects, to go
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = flags::period)]
    timeout: Duration,

    #[command(flatten)]
    kube: KubeArgs,
}

fn provider_name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned())
        .filter(|name| !name.is_empty() && is_label_value(name))
        .ok_or("it is not a provider's name")
}

struct Uninstall {
    client: Client,
    /// For our Nodes, claims and volumes.
    selector: String,
    dry_run: bool,
    deadline: Instant,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let selector = args
        .provider
        .as_ref()
        .map_or(keys::PROVIDER.to_owned(), |name| {
            format!("{}={name}", keys::PROVIDER)
        });
    let (client, deadline) = (
        cluster::connect(&args.kube).await?,
        Instant::now() + args.timeout,
    );
    let this = Uninstall {
        client,
        selector,
        dry_run: args.dry_run,
        deadline,
    };
    let nodes: Vec<Node> = list(&this.client, &this.selector, "")
        .await
        .context("cannot list the Nodes")?;
    if nodes.is_empty() {
        say(format_args!("no Node has the label {}", this.selector));
    }
    // First, since an evicted pod's ephemeral claim is deleted with it, and its data would go too.
    this.release_claims().await?;
    if args.provider.is_none() {
        this.hold_back_standbys().await?;
    }
    for node in &nodes {
        this.edit(Api::all(this.client.clone()), node, "cordoned", |node| {
            node.spec.get_or_insert_default().unschedulable = Some(true);
            node.annotations_mut()
                .insert(keys::UNINSTALL.to_owned(), "true".to_owned());
        })
        .await?;
    }
    let names: BTreeSet<_> = nodes.iter().map(Node::name_any).collect();
    this.empty(&names, false).await?;
    for node in &nodes {
        if !this.dry_run {
            absent_is_fine(
                Api::<Node>::all(this.client.clone())
                    .delete(&node.name_any(), &only(node))
                    .await,
            )?;
        }
        this.tell(&format!("node/{}", node.name_any()), "deleted");
    }
    // DaemonSets would have replaced theirs for as long as the Nodes were there.
    this.empty(&names, true).await?;
    if !this.dry_run {
        this.release_claims().await?;
        this.wait_for_providers(args.provider.as_deref()).await?;
    }
    if args.provider.is_none() {
        this.restore_daemon_sets().await?;
    }
    if !this.dry_run {
        let next = if args.provider.is_some() {
            "take the provider out of the services' flags"
        } else {
            "stop the services"
        };
        say(format_args!(
            "Done. Now {next}: a node-controller that restarts before then registers the nodes again."
        ));
    }
    Ok(())
}

fn only(object: &impl ResourceExt) -> DeleteParams {
    DeleteParams {
        preconditions: Some(Preconditions {
            uid: object.uid(),
            resource_version: None,
        }),
        ..Default::default()
    }
}

/// 409 means that the name is another object's by now.
fn absent_is_fine<T>(answer: kube::Result<T>) -> Result<(), ApiError> {
    match answer.map_err(ApiError::from) {
        Err(error) if !error.is(404) && !error.is(409) => Err(error),
        _ => Ok(()),
    }
}

impl Uninstall {
    fn tell(&self, what: &str, done: &str) {
        say(format_args!(
            "{what} {done}{}",
            if self.dry_run { " (dry run)" } else { "" }
        ));
    }

    /// Changes the live object, trying again on conflict.
    async fn edit<K>(
        &self,
        api: Api<K>,
        object: &K,
        done: &str,
        change: impl Fn(&mut K),
    ) -> anyhow::Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let name = object.name_any();
        let place = if object.namespace().is_some() {
            full_name(object)
        } else {
            name.clone()
        };
        let what = format!("{}/{place}", K::kind(&()).to_lowercase());
        let attempts = async {
            while let Some(live) = api.get_opt(&name).await? {
                let mut wanted = live.clone();
                change(&mut wanted);
                let Some(patch) = patch::between(live.meta(), &live, &wanted) else {
                    break;
                };
                let params = PatchParams {
                    dry_run: self.dry_run,
                    ..Default::default()
                };
                match api
                    .patch(&name, &params, &patch)
                    .await
                    .map_err(ApiError::from)
                {
                    Err(error) if error.is(409) && Instant::now() < self.deadline => {}
                    other => return other.map(|_| self.tell(&what, done)),
                }
            }
            Ok(())
        };
        attempts
            .await
            .with_context(|| format!("cannot change {what}"))
    }

    /// Without our finalizer, nothing ever deletes a claim's storage.
    async fn release_claims(&self) -> anyhow::Result<()> {
        for volume in list::<PersistentVolume>(&self.client, &self.selector, "").await? {
            self.edit(
                Api::all(self.client.clone()),
                &volume,
                "set to Retain",
                |volume| {
                    volume
                        .spec
                        .get_or_insert_default()
                        .persistent_volume_reclaim_policy = Some("Retain".to_owned());
                },
            )
            .await?;
        }
        for claim in list::<PersistentVolumeClaim>(&self.client, &self.selector, "").await? {
            let api = Api::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default());
            self.edit(
                api,
                &claim,
                "lost our finalizer, and keeps its data",
                |claim| {
                    claim
                        .metadata
                        .finalizers
                        .iter_mut()
                        .for_each(|all| all.retain(|held| held != keys::CLAIM_FINALIZER));
                },
            )
            .await?;
        }
        Ok(())
    }

    /// Evicts the pods that a drain would, or else those that it would leave, and waits until they have gone.
    async fn empty(&self, nodes: &BTreeSet<String>, staying: bool) -> anyhow::Result<()> {
        loop {
            let mut left = Vec::new();
            for node in nodes {
                let bound: Vec<Pod> =
                    list(&self.client, "", &format!("spec.nodeName={node}")).await?;
                for pod in bound
                    .iter()
                    .filter(|pod| pods::stays_on_drain(&pod.metadata).is_some() == staying)
                {
                    left.extend(
                        self.evict(pod, staying)
                            .await?
                            .map(|why| format!("{} ({why})", full_name(pod))),
                    );
                }
            }
            if left.is_empty() || self.dry_run {
                return Ok(());
            }
            if Instant::now() > self.deadline {
                bail!(
                    "{} pods have not gone, so run this again later: {}",
                    left.len(),
                    left[..left.len().min(5)].join(", ")
                );
            }
            sleep(POLL).await;
        }
    }

    /// Returns what the pod waits for, if it has to be waited for.
    async fn evict(&self, pod: &Pod, regardless: bool) -> anyhow::Result<Option<String>> {
        const STOPPING: &str = "it is stopping; sync and its provider must be running";
        if pod.metadata.deletion_timestamp.is_some() {
            return Ok((!pods::is_terminal(pod.status.as_ref())).then(|| STOPPING.to_owned()));
        }
        let (api, name) = (
            Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default()),
            pod.name_any(),
        );
        let answer = match (self.dry_run, regardless) {
            (true, _) => Ok(()),
            (false, true) => absent_is_fine(api.delete(&name, &only(pod)).await),
            (false, false) => absent_is_fine(
                api.evict(
                    &name,
                    &EvictParams {
                        delete_options: Some(only(pod)),
                        ..Default::default()
                    },
                )
                .await,
            ),
        };
        match answer {
            Err(error) if error.is(429) => return Ok(Some(error.message)),
            other => other.with_context(|| format!("cannot evict {}", full_name(pod)))?,
        }
        let bare =
            pods::controller(&pod.metadata).is_none() && !pods::is_terminal(pod.status.as_ref());
        self.tell(
            &format!("pod/{}", full_name(pod)),
            if bare {
                "evicted, with no controller to replace it"
            } else {
                "evicted"
            },
        );
        Ok(Some(STOPPING.to_owned()))
    }

    /// Only the leaders will know what to leave alone. A standby that took over would put it all back.
    async fn hold_back_standbys(&self) -> anyhow::Result<()> {
        let now = jiff::Timestamp::now().to_string();
        for leader in cluster::leaders(&self.client)
            .await?
            .iter()
            .filter(|leader| leader.service != "sync")
        {
            let api = Api::namespaced(
                self.client.clone(),
                &leader.lease.namespace().unwrap_or_default(),
            );
            let mark = |lease: &mut Lease| {
                drop(
                    lease
                        .annotations_mut()
                        .insert(keys::UNINSTALL.to_owned(), now.clone()),
                )
            };
            self.edit(api, &leader.lease, "closed to standbys", mark)
                .await?;
        }
        Ok(())
    }

    /// sync deletes the providers' copies after their last pod, and says on its Lease how many are left.
    async fn wait_for_providers(&self, only: Option<&str>) -> anyhow::Result<()> {
        let mut renewals = BTreeSet::new();
        loop {
            let mut syncs = cluster::leaders(&self.client).await?;
            syncs.retain(|leader| leader.service == "sync");
            let reported = syncs.iter().flat_map(|sync| {
                sync.report
                    .providers
                    .iter()
                    .map(move |(name, standing)| (sync, name, standing))
            });
            let (known, unknown): (Vec<_>, Vec<_>) = reported
                .filter(|(_, name, _)| only.is_none_or(|only| only == *name))
                .partition(|(sync, _, standing)| {
                    standing.holds > 0 || (standing.up && cluster::is_live(&sync.lease))
                });
            // The first counts may be from before there was anything to count.
            renewals.insert(Vec::from_iter(
                syncs.iter().map(|sync| sync.lease.resource_version()),
            ));
            match known.iter().find(|(.., standing)| standing.holds > 0) {
                None if known.is_empty() || renewals.len() > 2 => {
                    for (_, name, _) in unknown {
                        say(format_args!(
                            "warning: sync is not connected to provider {name}, so copies of objects may be left there"
                        ));
                    }
                    return Ok(());
                }
                Some((_, name, standing)) if Instant::now() > self.deadline => {
                    bail!(
                        "provider {name} still holds {} pods or objects; see farnode status, and run this again",
                        standing.holds
                    )
                }
                _ => sleep(POLL).await,
            }
        }
    }

    async fn restore_daemon_sets(&self) -> anyhow::Result<()> {
        let changed = async || -> Result<Vec<DaemonSet>, ApiError> {
            let marked = |set: &DaemonSet| {
                [keys::PINNED, keys::EXCLUDED, keys::UNINSTALL]
                    .iter()
                    .any(|key| set.annotations().contains_key(*key))
            };
            Ok(list(&self.client, "", "")
                .await?
                .into_iter()
                .filter(marked)
                .collect())
        };
        let api = |set: &DaemonSet| {
            Api::namespaced(self.client.clone(), &set.namespace().unwrap_or_default())
        };
        for set in changed().await? {
            let ask = |set: &mut DaemonSet| {
                drop(
                    set.annotations_mut()
                        .insert(keys::UNINSTALL.to_owned(), "true".to_owned()),
                )
            };
            self.edit(api(&set), &set, "restored", ask).await?;
        }
        let given_up = Instant::now() + TAINT_WAIT;
        while !self.dry_run && !changed().await?.is_empty() && Instant::now() < given_up {
            sleep(POLL).await;
        }
        for set in changed().await?.iter().filter(|_| !self.dry_run) {
            self.edit(
                api(set),
                set,
                "restored without the taint service",
                farnode_taint::restore_daemon_set,
            )
            .await?;
        }
        Ok(())
    }
}
