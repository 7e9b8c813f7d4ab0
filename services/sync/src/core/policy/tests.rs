use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use farnode_proto::provider::{Capability, GetInfoResponse};

use super::{users::PolicyUsers, verdict::*, *};
use crate::core::{copy_plan::CopyProgress, inputs::Blocker};

const BUDGET: Kind = Kind::PodDisruptionBudget;

fn parsed(kind: Kind, name: &str, manifest: Value) -> PodPolicy {
    let object = Object {
        namespace: "ns".into(),
        name: name.into(),
        json: manifest.to_string(),
        ..Default::default()
    };
    PodPolicy::parse(kind, &object).unwrap()
}

#[test]
fn a_missing_selector_selects_all_pods_for_a_network_policy_and_none_for_a_budget() {
    let labels = [("app".into(), "web".into())].into();
    let rule = |operator| json!([{"key": "app", "operator": operator, "values": ["db"]}]);
    for (kind, spec, expected) in [
        (Kind::NetworkPolicy, json!({}), true),
        (BUDGET, json!({}), false),
        (BUDGET, json!({"selector": {}}), true),
        (
            BUDGET,
            json!({"selector": {"matchLabels": {"app": "db"}}}),
            false,
        ),
        (
            BUDGET,
            json!({"selector": {"matchExpressions": rule("In")}}),
            false,
        ),
        (
            BUDGET,
            json!({"selector": {"matchExpressions": rule("NotIn")}}),
            true,
        ),
    ] {
        let policy = parsed(kind, "p", json!({"spec": spec}));
        assert_eq!(policy.selects(&labels), expected, "{kind} {spec}");
    }
}

#[test]
fn a_budget_with_any_name_has_a_valid_key() {
    let key = parsed(BUDGET, "My_Budget:1", json!({"spec": {}})).key;
    assert_eq!(key.to_string().parse(), Ok(key));
}

#[test]
fn a_budget_becomes_the_providers_share_of_what_must_stay() {
    for (observed, desired, healthy, allowed, healthy_there, expected, unhealthy_may_go) in [
        (2, 1, 1, 0, 1, 1, true),
        (2, 2, 3, 1, 3, 2, true),
        (2, 8, 10, 2, 3, 1, true),
        (2, 5, 10, 5, 3, 0, true),
        (2, 5, 5, 0, 0, 0, true),
        (2, 5, 3, 0, 1, 3, false),
        (2, 0, 0, 0, 0, 0, false),
        // The status is of an earlier spec.
        (1, 0, 3, 3, 3, 3, false),
    ] {
        let manifest = json!({
            "metadata": {"generation": 2},
            "spec": {"maxUnavailable": "20%", "selector": {}},
            "status": {
                "observedGeneration": observed,
                "desiredHealthy": desired,
                "currentHealthy": healthy,
                "disruptionsAllowed": allowed,
            },
        });
        let budget = parsed(BUDGET, "b", manifest.clone());
        let sent = budget.original(healthy_there).manifest_json(&budget.key);
        let sent: Value = serde_json::from_str(&sent).unwrap();
        let mut expected = json!({"minAvailable": expected, "selector": {}});
        if unhealthy_may_go {
            expected["unhealthyPodEvictionPolicy"] = "AlwaysAllow".into();
        }
        assert_eq!(sent["spec"], expected, "{manifest}");
    }
}

#[test]
fn a_pod_that_is_disrupted_counts_until_the_budgets_status_can_show_that() {
    let key = Key::new(BUDGET, "ns", "b");
    let now = Instant::now();
    let mut users = PolicyUsers::default();
    let mut set = |pod: &str, is_healthy| {
        let selecting = HashSet::from([key.clone()]);
        !users
            .set(&pod.into(), BUDGET, selecting, is_healthy, now)
            .is_empty()
    };
    assert!(set("a", true) && set("b", true) && set("c", true));
    assert!(!set("a", true) && !set("pending", false));
    assert!(set("a", false));
    users.release(&"b".into(), now);

    let count = &users.get(&key).unwrap().healthy;
    let later = count.next_fall(now).unwrap();
    assert_eq!(count.at(later - Duration::from_millis(1)), 3);
    assert_eq!(count.at(later), 1);
    assert_eq!(count.next_fall(later), None);

    for pod in ["a", "c", "pending"] {
        users.release(&pod.into(), now);
    }
    assert!(users.get(&key).is_none());
}

#[test]
fn only_a_network_policy_keeps_a_pod_from_starting() {
    let failed = PolicyCopyState {
        progress: CopyProgress::Blocked("forbidden".into()),
        ..Default::default()
    };
    let mut verdict = PolicyVerdict::default();
    verdict.note_currency(BUDGET, PolicyCurrency::Loading);
    verdict.note_copy(BUDGET, "b", &failed);
    assert_eq!(verdict.blocker, None);
    assert_eq!(
        verdict.warnings[0].message,
        "PodDisruptionBudget b: forbidden"
    );

    verdict.note_copy(Kind::NetworkPolicy, "n", &PolicyCopyState::default());
    assert_eq!(verdict.blocker, Some(Blocker::Loading));
    verdict.note_currency(Kind::NetworkPolicy, PolicyCurrency::Unreadable);
    assert!(matches!(verdict.blocker, Some(Blocker::Wait(_))));
}

#[test]
fn a_policy_that_is_not_copied_is_named_with_the_cause() {
    use Capability::*;
    for (kind, capability, cause) in [
        (
            Kind::NetworkPolicy,
            NetworkPolicies,
            Some("lacks NetworkPolicyControllers"),
        ),
        (
            Kind::NetworkPolicy,
            Pods,
            Some("capability network-policies"),
        ),
        (BUDGET, DisruptionBudgets, Some("lacks PDBControllers")),
        (BUDGET, Services, Some("capability disruption-budgets")),
        (BUDGET, Pods, None),
    ] {
        let info = GetInfoResponse {
            capabilities: vec![capability.into()],
            ..Default::default()
        };
        let mut verdict = PolicyVerdict::default();
        verdict.note_uncopied(kind, &["a", "b"], "far", &info);
        assert_eq!(verdict.blocker, None);
        assert_eq!(verdict.warnings.len(), usize::from(cause.is_some()));
        for (warning, cause) in verdict.warnings.iter().zip(cause) {
            assert!(warning.message.contains("a, b") && warning.message.ends_with(cause));
        }
    }
}
