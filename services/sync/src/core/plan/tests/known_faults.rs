//! What still goes wrong when a provider without start gates drops a pod without restarting.
//!
//! Such a provider cannot tell a repeated first apply from a new pod, and one of the released
//! contract cannot tell an update from one either. Each test pins a wrong result that
//! `docs/pods.md` states as a limit.

use super::model::{Happening::*, Model, Outcome::*};
use crate::core::plan::RunOnceGuard::*;

fn at_a_released_provider() -> Model {
    let mut model = Model::new("Never", MarkFirst);
    model.provider.takes_updates_for_starts = true;
    model.settle();
    model
}

#[test]
fn a_released_provider_takes_an_update_of_a_dropped_pod_for_a_start() {
    let mut model = at_a_released_provider();
    model.play(&[ProviderDropsPod, Edit, Step(Answered)]);
    assert_eq!(model.provider.starts, 2);
}

#[test]
fn a_repeated_apply_starts_a_run_once_pod_that_was_dropped_unseen_again() {
    let mut model = Model::new("Never", MarkFirst);
    model.play(&[Answered, Answered, Unanswered].map(Step));
    model.happen(ProviderDropsPod);
    model.settle();
    assert_eq!(model.provider.starts, 2);
}

/// Such a provider has broken the promise of its capability, on which sync relies in place of a
/// mark.
#[test]
fn a_new_sync_starts_a_run_once_pod_again_that_a_durable_provider_dropped_unseen() {
    let mut model = Model::new("Never", DurableRecord);
    model.play(&[Step(Answered), Step(Answered)]);
    model.play(&[ProviderDropsPod, SyncRestarts]);
    model.settle();
    assert_eq!(model.provider.starts, 2);
}

#[test]
fn a_late_update_that_starts_a_lost_pod_again_is_stopped() {
    let mut model = at_a_released_provider();
    model.play(&[Edit, Step(Delayed), ProviderDropsPod]);
    model.snapshot();
    model.happen(DelayedApplyArrives);
    while model.step(Answered) {}
    assert_eq!(model.provider.starts, 2, "{:?}", model.log);
    assert!(model.provider.stopping, "{:?}", model.log);
}

#[test]
fn a_late_apply_leaves_a_dropped_pod_at_an_old_revision_until_the_next_snapshot() {
    let listed_digest =
        |model: &Model| model.provider.pod.clone().unwrap().revision.unwrap().digest;
    let mut model = Model::new("Always", MarkFirst);
    model.play(&[Step(Delayed), Edit, Step(Answered), ProviderDropsPod]);
    model.settle();
    assert_ne!(listed_digest(&model), model.digest);

    model.snapshot();
    model.settle();
    assert_eq!(listed_digest(&model), model.digest);
}
