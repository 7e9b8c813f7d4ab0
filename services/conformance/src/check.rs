//! What a check is: a function, the rule that it holds the provider to, and when it applies.

use farnode_proto::provider::Capability;
use futures::future::LocalBoxFuture;

use crate::{caller::CheckCaller, provider::ProviderUnderTest, verdict::CheckResult};

/// `check!(function, [needs], "rule")` is a required [`Check`] that is named after its function.
macro_rules! check {
    ($run:ident, $needs:expr, $rule:literal) => {
        $crate::check::Check {
            function: stringify!($run),
            kind: $crate::check::CheckKind::Required,
            needs: &$needs,
            rule: $rule,
            run: |caller| Box::pin($run(caller)),
        }
    };
}
pub(crate) use check;

pub struct Check {
    pub function: &'static str,
    pub kind: CheckKind,
    /// The check is skipped unless all of these are met.
    pub needs: &'static [Need],
    pub rule: &'static str,
    pub run: fn(&CheckCaller) -> LocalBoxFuture<'_, CheckResult>,
}

/// What follows when a provider breaks a check's rule.
#[derive(Clone, Copy, PartialEq)]
pub enum CheckKind {
    /// The run fails.
    Required,
    /// The run fails, and [`Need::Running`] is unmet from then on. Such a check runs first.
    Gate,
    /// The contract only says "should", so there is a warning.
    Advisory,
}

impl Check {
    pub const fn gate(mut self) -> Self {
        self.kind = CheckKind::Gate;
        self
    }

    pub const fn advisory(mut self) -> Self {
        self.kind = CheckKind::Advisory;
        self
    }

    pub fn name(&self) -> String {
        self.function.replace('_', "-")
    }
}

/// Something that a check needs of the provider or the flags.
#[derive(PartialEq)]
pub enum Need {
    /// The provider declares the capability.
    Has(Capability),
    /// The provider does not declare the capability.
    Lacks(Capability),
    /// Pods start.
    Running,
    /// Pods start, and their commands really run.
    Commands,
    /// Pods start, and can really run a shell script.
    Shell,
    /// There is a `--restart-command`.
    Restart,
}

impl Need {
    /// `Err` says why a check with this need is skipped.
    pub fn verify(&self, provider: &ProviderUnderTest) -> Result<(), String> {
        let args = &provider.args;
        match *self {
            Self::Has(capability) => {
                let reason = format!("{} is not declared", capability.label());
                skip_unless(provider.info.can(capability), &reason)
            }
            Self::Lacks(capability) => {
                let reason = format!("{} is declared", capability.label());
                skip_unless(!provider.info.can(capability), &reason)
            }
            Self::Running => {
                Self::Has(Capability::Pods).verify(provider)?;
                skip_unless(provider.starts_pods.get(), "no pod starts")
            }
            Self::Commands => {
                Self::Running.verify(provider)?;
                skip_unless(!args.pods.simulated, "commands are simulated")
            }
            Self::Shell => {
                Self::Commands.verify(provider)?;
                skip_unless(!args.pods.shell.0.is_empty(), "there is no --shell")
            }
            Self::Restart => skip_unless(
                args.restart_command.is_some(),
                "there is no --restart-command",
            ),
        }
    }
}

fn skip_unless(is_met: bool, reason: &str) -> Result<(), String> {
    if is_met {
        return Ok(());
    }
    Err(reason.to_owned())
}
