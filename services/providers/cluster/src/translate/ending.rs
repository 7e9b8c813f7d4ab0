//! When the containers of a copy have ended for good.
//!
//! A kubelet shows a container's end first. Only later, with the pod's phase, does it say that it
//! evicted the pod. sync takes a pod for finished as soon as its containers are, and a finished
//! pod's status is final. So the end of the last container is kept back until the phase is there.

use std::collections::HashMap;

use farnode_proto::provider::{ContainerRunning, ContainerStatus, container_status::State};
use farnode_rules::pods::{is_sidecar, restart_rules};
use k8s_openapi::api::core::v1::{Container, Pod};

use super::copy_state::{app_containers, init_and_app_containers, init_containers};

/// Whether the container starts again after this exit code.
pub fn restarts_after(copy: &Pod, container: &Container, exit_code: i32) -> bool {
    let meets_a_rule = restart_rules(container).any(|rule| rule.matches(exit_code));

    let of_pod = copy
        .spec
        .as_ref()
        .and_then(|spec| spec.restart_policy.as_deref());
    match container.restart_policy.as_deref().or(of_pod) {
        Some("Never") => meets_a_rule,
        Some("OnFailure") => meets_a_rule || exit_code != 0,
        _ => true,
    }
}

/// If these statuses of the pod's own containers would finish it at home, shows the one that
/// ended last as still running, and unready. `earlier` has the same containers, as last reported.
pub fn keep_back_last_end(own: &mut [ContainerStatus], earlier: &[ContainerStatus], copy: &Pod) {
    if !would_finish(own, copy) {
        return;
    }
    let finished_at = |container: &ContainerStatus| {
        let time = container.terminated()?.finished_at.unwrap_or_default();
        Some(time.seconds)
    };
    let is_regular = |name: &str| init_and_app_containers(copy).any(|one| one.name == name);
    let just_ended = own
        .iter_mut()
        .zip(earlier)
        .filter(|(now, before)| now.terminated().is_some() && before.terminated().is_none())
        .map(|(now, _)| now)
        .filter(|container| is_regular(&container.name));
    // After a restart of the provider all of them seem new, but home has seen the earlier ends.
    if let Some(last) = just_ended.max_by_key(|container| finished_at(container)) {
        last.state = Some(State::Running(ContainerRunning {
            started_at: last.terminated().and_then(|end| end.started_at),
            starting: false,
            unready: true,
        }));
    }
}

/// Whether each of the pod's own app containers has exited with 0.
pub fn have_all_succeeded(own: &[ContainerStatus], copy: &Pod) -> bool {
    let mut apps = own
        .iter()
        .filter(|status| app_containers(copy).any(|app| app.name == status.name))
        .peekable();
    apps.peek().is_some() && apps.all(|app| app.terminated().is_some_and(|end| end.exit_code == 0))
}

fn would_finish(own: &[ContainerStatus], copy: &Pod) -> bool {
    let by_name: HashMap<_, _> = own.iter().map(|status| (&status.name, status)).collect();
    let is_own = |container: &&Container| by_name.contains_key(&container.name);
    let final_exit_code = |container: &Container| {
        let code = by_name.get(&container.name)?.terminated()?.exit_code;
        (!restarts_after(copy, container, code)).then_some(code)
    };

    let mut statuses = init_and_app_containers(copy).filter_map(|one| by_name.get(&one.name));
    if statuses.any(|status| status.running().is_some()) {
        return false;
    }
    let has_failed_init = init_containers(copy)
        .filter(|init| !is_sidecar(init))
        .filter_map(final_exit_code)
        .any(|code| code != 0);
    let mut apps = app_containers(copy).filter(is_own);
    has_failed_init || apps.all(|app| final_exit_code(app).is_some())
}
