//! What turns up while a pod is resolved, besides the pod itself.

use std::fmt::Display;

use super::{
    budget::{InputBudget, OverBudget},
    service_links::LinkDelivery,
};
use crate::core::notice::Notice;

/// The most gaps, and the most warnings, that are kept. Each may become an Event.
const MAX_NOTICES: usize = 64;

/// Why a pod cannot be sent at all.
#[derive(Clone, Debug, PartialEq)]
pub enum Blocker {
    /// For a moment, while something loads.
    Loading,
    /// Until the provider changes.
    Wait(Notice),
    /// For good, with the same effect as a provider's refusal.
    Refuse(Notice),
}

impl Blocker {
    pub(super) fn unsupported(why: String) -> Self {
        Self::Refuse(Notice::new("ProviderUnsupported", why))
    }
}

/// Why one part of a pod, such as a container or a volume, cannot be resolved.
pub enum Gap {
    Loading,
    Missing(String),
    /// This ends the work on the whole pod.
    OverBudget,
}

impl From<OverBudget> for Gap {
    fn from(_: OverBudget) -> Self {
        Self::OverBudget
    }
}

/// What a service account token is asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenSpec {
    pub audience: Option<String>,
    pub seconds: i64,
}

/// A file that is to hold a token.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenSlot {
    pub volume: String,
    pub path: String,
    pub spec: TokenSpec,
}

#[derive(Default)]
pub struct Findings {
    pub budget: InputBudget,
    pub links: LinkDelivery,
    /// The whole pod is too large, so its environments and most of its sources are left out.
    pub is_essentials_only: bool,
    pub is_loading: bool,
    pub tokens: Vec<TokenSlot>,
    pub gaps: Vec<Notice>,
    pub warnings: Vec<Notice>,
}

impl Findings {
    /// Records a gap, unless it is the end of the budget. If something is missing, `reason` is the
    /// reason of its notice.
    pub fn note_gap(&mut self, reason: &str, gap: Gap) -> Result<(), OverBudget> {
        match gap {
            Gap::Loading => self.is_loading = true,
            Gap::Missing(why) => keep(&mut self.gaps, reason, &why),
            Gap::OverBudget => return Err(OverBudget),
        }
        Ok(())
    }

    pub fn warn(&mut self, reason: &str, message: impl AsRef<str>) {
        keep(&mut self.warnings, reason, message.as_ref());
    }

    /// What follows when the budget runs out at this part of the pod. While an earlier part loads,
    /// the refusal waits, since it would then name another part and so be announced twice.
    pub fn over_budget_at(&self, part: impl Display) -> Blocker {
        if self.is_loading {
            return Blocker::Loading;
        }
        Blocker::Refuse(OverBudget::notice(part))
    }
}

fn keep(notices: &mut Vec<Notice>, reason: &str, message: &str) {
    if notices.len() < MAX_NOTICES {
        notices.push(Notice::new(reason, message));
    }
}
