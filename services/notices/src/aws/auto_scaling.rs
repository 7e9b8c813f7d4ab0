//! Prolongs and completes Auto Scaling's hooks.

use secrecy::ExposeSecret;

use super::{
    client::{AwsCall, AwsClient},
    endpoints::AwsService,
    error::{AwsCallError, NO_ACTIVE_HOOK},
};
use crate::notice::TerminationHook;

const API_VERSION: &str = "2011-01-01";

/// How a call found the hook.
#[derive(Clone, Copy, PartialEq)]
pub enum HookState {
    Open,
    /// It has been completed, or has timed out.
    Over,
    /// AWS does not know its group or its name, and would say so at every attempt.
    Unknown,
}

impl AwsClient {
    /// Starts the hook's timeout anew.
    pub async fn record_heartbeat(
        &self,
        hook: &TerminationHook,
    ) -> Result<HookState, AwsCallError> {
        self.call_hook("RecordLifecycleActionHeartbeat", hook, &[])
            .await
    }

    /// Lets the instance go, after any other hooks that its group has.
    pub async fn complete_hook(&self, hook: &TerminationHook) -> Result<HookState, AwsCallError> {
        let result = [("LifecycleActionResult", "CONTINUE")];
        self.call_hook("CompleteLifecycleAction", hook, &result)
            .await
    }

    async fn call_hook(
        &self,
        action: &'static str,
        hook: &TerminationHook,
        more: &[(&str, &str)],
    ) -> Result<HookState, AwsCallError> {
        let mut parameters = vec![
            ("AutoScalingGroupName", hook.group.as_str()),
            ("LifecycleHookName", hook.name.as_str()),
            ("InstanceId", hook.instance.as_str()),
        ];
        if let Some(token) = &hook.token {
            parameters.push(("LifecycleActionToken", token.expose_secret()));
        }
        parameters.extend(more);

        let call = AwsCall::query(AwsService::AutoScaling, API_VERSION, action, &parameters);
        match self.call(call).await {
            Ok(_) => Ok(HookState::Open),
            Err(error) if error.has_code(NO_ACTIVE_HOOK) => Ok(HookState::Over),
            Err(error) if error.has_code("ValidationError") => Ok(HookState::Unknown),
            Err(error) => Err(error),
        }
    }
}
