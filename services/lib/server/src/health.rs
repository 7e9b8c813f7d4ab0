//! Whether a server is ready.

use tokio::sync::watch;

/// Switches gRPC health and `/readyz`. A server starts out not serving. Clones share the switch.
#[derive(Clone, Default)]
pub struct Health(watch::Sender<ServerReadiness>);

#[derive(Default)]
pub(crate) struct ServerReadiness {
    is_serving: bool,
    pub problem: Option<String>,
}

impl ServerReadiness {
    pub fn is_ready(&self) -> bool {
        self.is_serving && self.problem.is_none()
    }
}

impl Health {
    /// Says whether the server is ready, problems aside. Setting the same value again wakes nobody.
    pub fn set(&self, serving: bool) {
        self.0.send_if_modified(|current| {
            let changed = current.is_serving != serving;
            current.is_serving = serving;
            changed
        });
    }

    /// While there is a problem the server is not ready, whatever [`Health::set`] says. `/readyz`
    /// shows the text to anybody who asks.
    pub fn set_problem(&self, problem: Option<String>) {
        self.0.send_modify(|current| current.problem = problem);
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<ServerReadiness> {
        self.0.subscribe()
    }
}
