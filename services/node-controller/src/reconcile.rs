//! Performs the plan's steps against the API server.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_kube::{
    ApiError,
    events::{self, Recorder},
    names::{NodeName, ProviderName},
    patch, pods,
    queue::Next,
};
use farnode_kubelet_api::Trouble;
use farnode_server::{Backoff, VERSION};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PatchParams, PostParams, Preconditions},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    offer::{Condition, Offer},
    plan::{self, Found, Step, Word},
    render::{Render, Settings},
    world::{View, World},
};

/// Nodes without our label are outside our watch, so a clash with one is looked at again after this long.
const CLASH_RECHECK: Duration = Duration::from_secs(10);

const VERSION_RECHECK: Duration = Duration::from_secs(300);

pub struct Reconciler {
    client: Client,
    nodes: Api<Node>,
    world: Arc<World>,
    /// One for each provider, so that its floods drop only its own Events.
    events: HashMap<ProviderName, Recorder>,
    settings: Settings,
    api_version: Mutex<String>,
    certificate: Mutex<Option<Condition>>,
    /// The last complaint about each node, so that it is made once.
    complaints: Mutex<HashMap<(ProviderName, NodeName), String>>,
}

/// The API server's version as MAJOR.MINOR.PATCH. Waits for the server if need be.
pub async fn api_version(client: &Client) -> String {
    let mut failures = 0u32;
    loop {
        match client.apiserver_version().await {
            Ok(info) => {
                return info
                    .git_version
                    .trim_start_matches('v')
                    .split(['-', '+'])
                    .take(1)
                    .collect();
            }
            Err(error) if failures == 0 => {
                tracing::warn!(error = %ApiError::from(error), "waiting for the API server")
            }
            Err(_) => {}
        }
        failures = failures.saturating_add(1);
        tokio::time::sleep(Backoff::from_millis(100, 2000).jittered(failures)).await;
    }
}

impl Reconciler {
    pub fn new(
        client: Client,
        world: Arc<World>,
        events: HashMap<ProviderName, Recorder>,
        settings: Settings,
        api_version: String,
    ) -> Self {
        let nodes = Api::all(client.clone());
        Self {
            client,
            nodes,
            world,
            events,
            settings,
            api_version: api_version.into(),
            certificate: Mutex::default(),
            complaints: Mutex::default(),
        }
    }

    /// Keeps the nodes' kubelet version in step with upgrades of the cluster.
    pub async fn follow_api_version(&self) {
        loop {
            tokio::time::sleep(VERSION_RECHECK).await;
            let version = api_version(&self.client).await;
            if std::mem::replace(&mut *self.api_version.lock(), version.clone()) != version {
                self.world.queue_everything();
            }
        }
    }

    /// Shows on every Node what is wrong with the kubelet API's certificate.
    pub async fn follow_certificate(&self, mut trouble: watch::Receiver<Option<Trouble>>) {
        while trouble.changed().await.is_ok() {
            *self.certificate.lock() = trouble
                .borrow_and_update()
                .as_ref()
                .map(|trouble| Condition::new(false, trouble.reason, &trouble.message));
            self.world.queue_everything();
        }
    }

    pub async fn reconcile(self: Arc<Self>, provider: ProviderName, name: NodeName) -> Next {
        let Some(view) = self.world.view(&provider, &name) else {
            return Next::Rest;
        };
        let (next, complaint) = match self.perform(&provider, &name, &view).await {
            Ok(outcome) => outcome,
            // The Node changed under us, and the watch will bring the news.
            Err(error) if error.is(409) || error.is(404) => return Next::Retry,
            Err(error) => (Next::Retry, Some(format!("cannot write the Node: {error}"))),
        };
        let key = (provider.clone(), name.clone());
        match complaint {
            None => drop(self.complaints.lock().remove(&key)),
            Some(text)
                if self.complaints.lock().insert(key, text.clone()).as_ref() != Some(&text) =>
            {
                tracing::error!(%provider, node = %name, "{text}");
                if let Some(live) = view
                    .live
                    .filter(|live| plan::owner(live) == Some(&provider))
                {
                    self.events[&provider].warning(events::about(&*live), "NodeSyncFailed", &text);
                }
            }
            Some(_) => {}
        }
        next
    }

    /// Does the next step. Returns when to look again, and what the operator should know.
    async fn perform(
        &self,
        provider: &ProviderName,
        name: &NodeName,
        view: &View,
    ) -> Result<(Next, Option<String>), ApiError> {
        let found = match (&view.live, &view.deleted) {
            (Some(live), _)
                if plan::is_leaving(&view.word, live) && self.is_drained(name).await =>
            {
                Found::Drained(live)
            }
            (Some(live), _) => Found::Live(live),
            (None, Some(last)) => Found::Deleted(last),
            (None, None) => Found::Nothing,
        };
        let kubelet_version = format!("v{}-farnode-{VERSION}", self.api_version.lock());
        let render = Render {
            provider,
            settings: &self.settings,
            kubelet_version: &kubelet_version,
            certificate: self.certificate.lock().clone(),
            now: Timestamp::now(),
        };
        let mut next = Next::Rest;
        match (
            plan::next_step(name, &view.word, found, &render),
            &view.live,
        ) {
            (Step::Refuse(reason), _) => return Ok((Next::Rest, Some(reason))),
            (Step::Create(node), _) => {
                match self
                    .nodes
                    .create(&PostParams::default(), &node)
                    .await
                    .map_err(ApiError::from)
                {
                    Ok(created) => {
                        tracing::info!(%provider, node = %name, again = view.deleted.is_some(), "created the Node");
                        self.world.observe(created);
                    }
                    Err(error) if error.is(409) => match self.nodes.get(name).await? {
                        other if plan::owner(&other).is_none() => {
                            return Ok((
                                Next::After(CLASH_RECHECK),
                                Some(plan::clash(&other, provider)),
                            ));
                        }
                        labelled => self.world.observe(labelled),
                    },
                    Err(error) => return Err(error),
                }
            }
            (Step::Update(wanted, again), Some(live)) => {
                self.update(live, *wanted).await?;
                next = again.map_or(Next::Rest, Next::After);
            }
            (Step::Delete, Some(live)) => self.delete(provider, live).await?,
            _ if matches!(view.word, Word::Missing | Word::Withdrawn) => {
                self.world.forget(provider, name)
            }
            _ => {}
        }
        let complaint = match &view.word {
            Word::Offered(offer) => shortfall(offer, view.live.as_deref()),
            Word::Invalid(problem, _) => {
                Some(format!("the provider offers an invalid node: {problem}"))
            }
            _ => None,
        };
        Ok((next, complaint))
    }

    /// Asks the API server, not the taint service, which may not be running at all. In doubt, it is not drained.
    async fn is_drained(&self, name: &str) -> bool {
        let params = ListParams::default().fields(&format!("spec.nodeName={name}"));
        let listed = Api::<Pod>::all(self.client.clone())
            .list_metadata(&params)
            .await;
        listed.is_ok_and(|listed| {
            listed
                .iter()
                .all(|pod| pods::stays_on_drain(&pod.metadata).is_some())
        })
    }

    /// Status goes first: what it dropped is then still on record if the second write never happens.
    async fn update(&self, live: &Node, wanted: Node) -> Result<(), ApiError> {
        let (name, params) = (live.name_any(), PatchParams::default());
        let new_status = Node {
            status: wanted.status.clone(),
            ..live.clone()
        };
        let mut written = None;
        if let Some(patch) = patch::between(&live.metadata, live, &new_status) {
            written = Some(self.nodes.patch_status(&name, &params, &patch).await?);
        }
        if let Some(patch) = patch::between(
            &written.as_ref().unwrap_or(live).metadata,
            &new_status,
            &wanted,
        ) {
            written = Some(self.nodes.patch(&name, &params, &patch).await?);
        }
        written
            .into_iter()
            .for_each(|node| self.world.observe(node));
        Ok(())
    }

    async fn delete(&self, provider: &ProviderName, live: &Node) -> Result<(), ApiError> {
        if live.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        // The version too, so that a Node that was just handed to somebody else survives.
        let preconditions = Some(Preconditions {
            uid: live.uid(),
            resource_version: live.resource_version(),
        });
        let answer = self
            .nodes
            .delete(
                &live.name_any(),
                &DeleteParams {
                    preconditions,
                    ..Default::default()
                },
            )
            .await?;
        tracing::info!(%provider, node = live.name_any(), "deleted the Node");
        if answer.is_right() {
            self.world.observe_deletion(live.clone(), true);
        }
        Ok(())
    }
}

/// What of an offer does not show on the Node.
fn shortfall(offer: &Offer, live: Option<&Node>) -> Option<String> {
    let held_id = live?
        .spec
        .as_ref()
        .and_then(|spec| spec.provider_id.as_ref());
    if !offer.dropped.is_empty() {
        Some(format!(
            "a provider may not set these labels or annotations, so they are left out: {}",
            offer.dropped.join(", ")
        ))
    } else if held_id
        .is_some_and(|held| !offer.provider_id.is_empty() && *held != offer.provider_id)
    {
        Some("the provider ID has changed, but a Node's cannot; delete the Node to have it made anew".to_owned())
    } else {
        None
    }
}
