//! What to do about one node. Pure: the caller performs the step, and asks again when anything changes.

use std::time::Duration;

use farnode_kube::{api_time, keys, non_empty};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeSpec};
use kube::{ResourceExt, api::ObjectMeta};

use crate::{
    offer::{Condition, Offer},
    render::{Render, WITHDRAWN, set_condition},
};

/// How often a leaving node's pods are listed.
const DRAIN_CHECK: Duration = Duration::from_secs(2);

/// What a provider says about a node.
#[derive(Clone, Debug)]
pub enum Word {
    /// Nothing that can be acted on: it is starting or restarting, within its grace.
    Awaited,
    /// It has not answered for longer than its grace.
    Silent(String),
    Offered(std::sync::Arc<Offer>),
    /// Why, and the node's Ready condition, which is heeded all the same.
    Invalid(String, Condition),
    /// Its whole snapshot does not hold the node.
    Missing,
    Withdrawn,
}

/// What the cluster has under a node's name.
#[derive(Clone, Copy)]
pub enum Found<'a> {
    Live(&'a Node),
    /// A live one that is leaving, and has no pod left that a drain would evict.
    Drained(&'a Node),
    /// One of ours that somebody deleted, as it last was.
    Deleted(&'a Node),
    Nothing,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Rest,
    Create(Box<Node>),
    /// Make the live Node look like this, and ask again after the time, if any.
    Update(Box<Node>, Option<Duration>),
    Delete,
    /// Leave the Node alone, and tell the operator why.
    Refuse(String),
}

pub fn owner(node: &Node) -> Option<&str> {
    node.labels().get(keys::PROVIDER).map(String::as_str)
}

/// Whether the provider has withdrawn the node, now or before a restart of either side.
pub fn is_leaving(word: &Word, live: &Node) -> bool {
    match word {
        Word::Withdrawn => true,
        Word::Missing | Word::Silent(_) => live.annotations().contains_key(keys::WITHDRAWN_AT),
        Word::Awaited | Word::Offered(_) | Word::Invalid(..) => false,
    }
}

pub fn next_step(name: &str, word: &Word, found: Found, render: &Render) -> Step {
    let ours = |node| owner(node) == Some(render.provider);
    match (word, found) {
        (_, Found::Drained(live)) if ours(live) && is_leaving(word, live) => Step::Delete,
        (_, Found::Live(live)) if ours(live) => maintain(word, live, render),
        (Word::Offered(_), Found::Live(other)) => Step::Refuse(clash(other, render.provider)),
        (Word::Offered(_), Found::Deleted(last)) if !ours(last) => {
            Step::Refuse(clash(last, render.provider))
        }
        (_, Found::Deleted(last))
            if !render.settings.recreate
                || last.annotations().contains_key(keys::UNINSTALL)
                || !ours(last)
                || is_leaving(word, last) =>
        {
            Step::Rest
        }
        // Even with no word from the provider, or Kubernetes would delete the node's pods within a minute.
        (Word::Awaited | Word::Silent(_) | Word::Invalid(..), Found::Deleted(last)) => {
            Step::Create(
                Node {
                    status: last.status.clone(),
                    ..successor(last)
                }
                .into(),
            )
        }
        (Word::Offered(offer), Found::Deleted(last)) => create(successor(last), offer, render),
        (Word::Offered(offer), Found::Nothing) => {
            let metadata = ObjectMeta {
                name: Some(name.to_owned()),
                ..Default::default()
            };
            create(
                Node {
                    metadata,
                    ..Default::default()
                },
                offer,
                render,
            )
        }
        _ => Step::Rest,
    }
}

pub fn clash(other: &Node, provider: &str) -> String {
    let name = other.name_any();
    match owner(other) {
        Some(owner) => {
            format!("the Node {name} belongs to provider {owner}; rename one of the two nodes")
        }
        None => format!(
            "a Node {name} exists and is not farnode's; rename the provider's node, or hand this one over with \
             `kubectl label node {name} {}={provider}`",
            keys::PROVIDER
        ),
    }
}

fn create(mut node: Node, offer: &Offer, render: &Render) -> Step {
    render.apply(offer, &mut node);
    Step::Create(node.into())
}

/// A new Node with what people put on the deleted one.
fn successor(last: &Node) -> Node {
    let ObjectMeta {
        name,
        labels,
        annotations,
        ..
    } = last.metadata.clone();
    let NodeSpec {
        unschedulable,
        taints,
        ..
    } = last.spec.clone().unwrap_or_default();
    Node {
        metadata: ObjectMeta {
            name,
            labels,
            annotations,
            ..Default::default()
        },
        spec: non_empty(NodeSpec {
            unschedulable,
            taints,
            ..Default::default()
        }),
        status: None,
    }
}

fn maintain(word: &Word, live: &Node, render: &Render) -> Step {
    let mut node = Box::new(live.clone());
    let not_ready = |node: &mut Node, reason, message: String| {
        set_condition(
            node,
            "Ready",
            &Condition::new(false, reason, &message),
            render.now,
        );
    };
    match word {
        Word::Awaited => return Step::Rest,
        Word::Invalid(_, ready) => set_condition(&mut node, "Ready", ready, render.now),
        Word::Offered(offer) => render.apply(offer, &mut node),
        Word::Silent(error) => {
            not_ready(
                &mut node,
                "ProviderUnavailable",
                format!("provider {} does not answer: {error}", render.provider),
            );
        }
        Word::Missing if !is_leaving(word, live) => {
            // Kept on the Node, so that a restart of this service does not start the wait over.
            let since = time_annotation(&mut node, keys::MISSING_SINCE, render.now);
            let Some(left) = time_left(since, render.settings.retention, render.now) else {
                return Step::Delete;
            };
            let message = format!(
                "provider {} has not listed this node since {since}",
                render.provider
            );
            not_ready(&mut node, "MissingAtProvider", message);
            return Step::Update(node, Some(left));
        }
        Word::Missing | Word::Withdrawn => {}
    }
    if is_leaving(word, live) {
        withdraw(node, render)
    } else {
        Step::Update(node, None)
    }
}

/// Asks for a drain that ends when the Node will be deleted regardless.
fn withdraw(mut node: Box<Node>, render: &Render) -> Step {
    let (since, timeout) = (
        time_annotation(&mut node, keys::WITHDRAWN_AT, render.now),
        render.settings.withdraw_timeout,
    );
    let Some(left) = time_left(since, timeout, render.now) else {
        return Step::Delete;
    };
    let sooner = node
        .annotations()
        .get(keys::DRAIN_DEADLINE)
        .and_then(|text| text.parse::<Timestamp>().ok());
    let deadline = sooner
        .into_iter()
        .chain(since.checked_add(timeout).ok())
        .min()
        .unwrap_or(since);
    node.annotations_mut()
        .entry(keys::DRAIN.to_owned())
        .or_insert_with(|| WITHDRAWN.to_owned());
    node.annotations_mut().remove(keys::DRAIN_TIMEOUT);
    node.annotations_mut()
        .insert(keys::DRAIN_DEADLINE.to_owned(), deadline.to_string());
    Step::Update(node, Some(left.min(DRAIN_CHECK)))
}

/// The time in an annotation, which is set to now if it holds none.
fn time_annotation(node: &mut Node, key: &str, now: Timestamp) -> Timestamp {
    let time = node
        .annotations()
        .get(key)
        .and_then(|text| text.parse().ok())
        .unwrap_or(api_time(now).0);
    node.annotations_mut()
        .insert(key.to_owned(), time.to_string());
    time
}

/// What is left of a wait. It is a second longer, as `since` was rounded down.
fn time_left(since: Timestamp, wait: Duration, now: Timestamp) -> Option<Duration> {
    let waited = Duration::try_from(now.duration_since(since)).unwrap_or_default();
    non_empty((wait + Duration::from_secs(1)).saturating_sub(waited))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::render::Settings;

    fn node(owner: Option<&str>) -> Node {
        let labels = owner.map_or(json!({}), |owner| json!({keys::PROVIDER: owner}));
        serde_json::from_value(json!({
            "metadata": {"name": "n", "uid": "old", "resourceVersion": "1", "labels": labels, "annotations": {"a": "b"}},
            "spec": {"unschedulable": true, "podCIDR": "10.0.0.0/24", "taints": [{"key": "t", "effect": "NoSchedule"}]},
        }))
        .unwrap()
    }

    fn step(word: &Word, found: Found, recreate: bool, second: i64) -> Step {
        let settings = Settings {
            recreate,
            retention: Duration::from_secs(600),
            withdraw_timeout: Duration::from_secs(60),
            ..Default::default()
        };
        let now = Timestamp::from_second(second).unwrap();
        next_step(
            "n",
            word,
            found,
            &Render {
                provider: "p",
                settings: &settings,
                kubelet_version: "v",
                certificate: None,
                now,
            },
        )
    }

    fn offered() -> Word {
        Word::Offered(Default::default())
    }

    #[test]
    fn somebody_elses_node_is_never_written() {
        let words = [
            offered(),
            Word::Awaited,
            Word::Silent("x".into()),
            Word::Missing,
            Word::Withdrawn,
        ];
        for other in [node(None), node(Some("q"))] {
            for word in &words {
                assert!(
                    matches!(
                        step(word, Found::Live(&other), true, 0),
                        Step::Rest | Step::Refuse(_)
                    ),
                    "{word:?}"
                );
            }
        }
    }

    #[test]
    fn a_deleted_node_comes_back_with_what_people_put_on_it() {
        let last = node(Some("p"));
        let Step::Create(new) = step(&offered(), Found::Deleted(&last), true, 0) else {
            panic!()
        };
        assert_eq!(
            (
                &new.metadata.uid,
                &new.metadata.resource_version,
                &*new.annotations()["a"]
            ),
            (&None, &None, "b")
        );
        let spec = new.spec.unwrap();
        assert_eq!(
            (
                spec.unschedulable,
                spec.pod_cidr,
                spec.taints.unwrap().len()
            ),
            (Some(true), None, 2)
        );
        assert!(matches!(
            step(&Word::Silent("x".into()), Found::Deleted(&last), true, 0),
            Step::Create(_)
        ));
        assert_eq!(
            step(&Word::Missing, Found::Deleted(&last), true, 0),
            Step::Rest
        );
        assert_eq!(
            step(&offered(), Found::Deleted(&last), false, 0),
            Step::Rest
        );
    }

    #[test]
    fn a_withdrawn_node_is_drained_first_also_across_a_restart() {
        let Step::Update(leaving, _) =
            step(&Word::Withdrawn, Found::Live(&node(Some("p"))), true, 1000)
        else {
            panic!()
        };
        assert_eq!(
            leaving.annotations()[keys::DRAIN_DEADLINE],
            Timestamp::from_second(1060).unwrap().to_string()
        );
        assert!(
            matches!(step(&Word::Missing, Found::Live(&leaving), true, 1060), Step::Update(same, _) if same == leaving)
        );
        assert_eq!(
            step(&Word::Missing, Found::Drained(&leaving), true, 1001),
            Step::Delete
        );
        assert_eq!(
            step(&Word::Missing, Found::Live(&leaving), true, 1061),
            Step::Delete
        );
        let Step::Update(back, None) = step(&offered(), Found::Live(&leaving), true, 1001) else {
            panic!()
        };
        assert!(
            back.annotations()
                .keys()
                .all(|key| !key.contains("drain") && key != keys::WITHDRAWN_AT)
        );
    }

    #[test]
    fn a_missing_node_is_deleted_only_after_an_unbroken_retention() {
        let Step::Update(marked, _) =
            step(&Word::Missing, Found::Live(&node(Some("p"))), true, 1000)
        else {
            panic!()
        };
        assert!(matches!(
            step(&Word::Missing, Found::Live(&marked), true, 1600),
            Step::Update(_, Some(_))
        ));
        assert!(matches!(
            step(&Word::Silent("x".into()), Found::Live(&marked), true, 9999),
            Step::Update(_, None)
        ));
        assert_eq!(
            step(&Word::Missing, Found::Live(&marked), true, 1601),
            Step::Delete
        );
        let Step::Update(back, _) = step(&offered(), Found::Live(&marked), true, 1500) else {
            panic!()
        };
        assert!(matches!(
            step(&Word::Missing, Found::Live(&back), true, 1601),
            Step::Update(..)
        ));
    }
}
