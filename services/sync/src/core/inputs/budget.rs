//! The limit on all that is built for one pod.
//!
//! A small pod can stand for a great deal: a variable may repeat the one before it twice, and a
//! ConfigMap may be named a thousand times. So whatever is copied is first paid for here, even if
//! something later replaces it. Only a value that is made from the pod alone, and so cannot be much
//! larger than the pod, may be paid for after it is made.

use std::fmt::Display;

use crate::core::{
    limits::{MAX_INPUT_BYTES, PART_BYTES},
    notice::Notice,
};

/// What a variable, word or file costs besides its text, so that empty ones are not free.
const ENTRY_BYTES: usize = 32;

/// The pod has used up its budget. Every later payment fails too.
#[derive(Debug, PartialEq)]
pub struct OverBudget;

/// How many bytes have been paid for so far.
#[derive(Clone, Default)]
pub struct InputBudget {
    spent: usize,
}

impl InputBudget {
    pub fn spend(&mut self, bytes: usize) -> Result<(), OverBudget> {
        self.spent = self.spent.saturating_add(bytes);
        if self.spent > MAX_INPUT_BYTES {
            return Err(OverBudget);
        }
        Ok(())
    }

    /// Pays for one variable, word or file, whose text has this length.
    pub fn spend_on_entry(&mut self, bytes: usize) -> Result<(), OverBudget> {
        self.spend(ENTRY_BYTES + bytes)
    }

    /// Pays for so many containers, volumes, tokens or sources.
    pub fn spend_on_parts(&mut self, count: usize) -> Result<(), OverBudget> {
        self.spend(count.saturating_mul(PART_BYTES))
    }
}

impl OverBudget {
    /// The refusal, which names the part of the pod at which the budget ran out.
    pub fn notice(part: impl Display) -> Notice {
        let limit = MAX_INPUT_BYTES >> 20;
        let message = format!(
            "with {part}, the pod passes the limit of {limit} MiB on all that is built for it: \
             its manifest, its variables and arguments after expansion, its files, and its service \
             links, which enableServiceLinks: false turns off"
        );
        Notice::new("PodTooLarge", message)
    }
}
