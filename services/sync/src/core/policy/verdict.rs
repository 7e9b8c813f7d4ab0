//! What a pod's policies mean for it: whether it may start, and what its owner is told.

use farnode_proto::{
    object::Kind,
    provider::{Capability, GetInfoResponse},
};

use super::controller_name;
use crate::core::{copy_plan::CopyProgress, inputs::Blocker, notice::Notice};

/// The most warnings that a pod gets about its policies.
const MAX_WARNINGS: usize = 16;

/// The most policies that one warning names.
const MAX_NAMES: usize = 5;

/// How a policy's copy stands at a provider.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyCopyState {
    pub progress: CopyProgress,
    /// How the copy is stricter than its original, in the provider's words.
    pub warning: String,
}

impl Default for PolicyCopyState {
    fn default() -> Self {
        Self {
            progress: CopyProgress::Underway,
            warning: String::new(),
        }
    }
}

/// Whether the policies of one kind that sync knows of are the cluster's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PolicyCurrency {
    #[default]
    Loading,
    Current,
    /// The cache cannot be reached, does not serve the kind, or may not watch it.
    Unreadable,
}

#[derive(Debug, Default, PartialEq)]
pub struct PolicyVerdict {
    /// Why the pod may not start. Only NetworkPolicies hold a pod, and never one that has started.
    pub blocker: Option<Blocker>,
    pub warnings: Vec<Notice>,
}

impl PolicyVerdict {
    /// Notes the policies that select the pod, of a kind that its provider is not sent.
    pub fn note_uncopied(
        &mut self,
        kind: Kind,
        names: &[&str],
        provider: &str,
        info: &GetInfoResponse,
    ) {
        let is_wanted = info.can(kind.capability());
        // Budgets hold through the cluster's own evictions, unless the back end is a cluster too.
        let holds_anyway = kind == Kind::PodDisruptionBudget && !info.can(Capability::Services);
        if names.is_empty() || (holds_anyway && !is_wanted) {
            return;
        }

        let cause = if is_wanted {
            format!(
                "sync's --enable-controllers lacks {}",
                controller_name(kind)
            )
        } else {
            format!("it lacks the capability {}", kind.capability().label())
        };
        let (reason, effect) = if kind == Kind::NetworkPolicy {
            ("NetworkPolicyNotEnforced", "the pod's traffic")
        } else {
            ("DisruptionBudgetNotEnforced", "evictions there")
        };
        let (named, others) = names.split_at(names.len().min(MAX_NAMES));
        let mut names = named.join(", ");
        if !others.is_empty() {
            names += &format!(" and {} more", others.len());
        }
        let message =
            format!("at provider {provider}, {kind} {names} does not restrict {effect}: {cause}");
        self.warn(Notice::new(reason, message));
    }

    /// Notes how current the policies are, of a kind that the provider is sent.
    pub fn note_currency(&mut self, kind: Kind, currency: PolicyCurrency) {
        let progress = match currency {
            PolicyCurrency::Current => CopyProgress::Done,
            PolicyCurrency::Loading => CopyProgress::Underway,
            PolicyCurrency::Unreadable => CopyProgress::Blocked(format!(
                "the informer cache cannot read them. {} needs a cache that serves them, and whose \
                 role may list and watch them",
                controller_name(kind)
            )),
        };
        self.note_progress(kind, "objects", &progress);
    }

    /// Notes the copy of one policy that selects the pod.
    pub fn note_copy(&mut self, kind: Kind, name: &str, state: &PolicyCopyState) {
        self.note_progress(kind, name, &state.progress);
        if !state.warning.is_empty() {
            self.warn(tightened(kind, name, &state.warning));
        }
    }

    fn note_progress(&mut self, kind: Kind, name: &str, progress: &CopyProgress) {
        let holds_pod = kind == Kind::NetworkPolicy;
        match progress {
            CopyProgress::Underway if holds_pod => {
                self.blocker.get_or_insert(Blocker::Loading);
            }
            CopyProgress::Done | CopyProgress::Underway => {}
            CopyProgress::Blocked(why) => {
                let notice = Notice::new("FailedMirror", format!("{kind} {name}: {why}"));
                if holds_pod {
                    self.blocker = Some(Blocker::Wait(notice.clone()));
                }
                self.warn(notice);
            }
        }
    }

    fn warn(&mut self, notice: Notice) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(notice);
        }
    }
}

/// The notice for a provider's warning about its copy of a policy.
pub fn tightened(kind: Kind, name: &str, warning: &str) -> Notice {
    Notice::new("PolicyTightened", format!("{kind} {name}: {warning}"))
}
