//! What a supervisor needs of whatever runs its containers.
//!
//! Each run of a container goes [`Runtime::prepare`], [`Prepared::start`], [`Sandbox::close`]. A
//! runtime does not decide when any of them happens.

use std::{io, path::Path};

use farnode_pod::PrepareError;
use farnode_proto::provider::{Container, ContainerStatus, Pod, Usage};
use farnode_provider_kit::async_trait;

use crate::{
    ownership::Ownership,
    stdio::{StreamEnds, Wiring},
};

/// Runs the containers of one pod.
#[async_trait]
pub trait Runtime: Send + Sync + 'static {
    /// Gets ready for a run, for example by pulling its image. It may take any time, and is
    /// dropped if the pod stops or its image changes. It must not run the container's command:
    /// nothing is on record yet, and after an error it is called again.
    async fn prepare(
        &self,
        pod: &Pod,
        spec: &Container,
        events: &dyn Events,
    ) -> Result<Box<dyn Prepared>, PrepareError>;

    /// Says why an ephemeral container is refused, if it is. The provider has judged only the pod's
    /// other containers, since one that was added later must not stop the pod's updates.
    fn admit_ephemeral(&self, _pod: &Pod, _spec: &Container) -> Result<(), String> {
        Ok(())
    }

    /// The pod's addresses, as far as it has any yet.
    fn ips(&self) -> Vec<String>;

    /// Whom the files of the pod's volumes belong to.
    fn ownership(&self) -> Ownership;

    /// The host that probes and hooks dial when they name none.
    fn probe_host(&self) -> String {
        "127.0.0.1".to_owned()
    }

    /// Moves the calling thread into the pod's network, for good.
    fn enter_network(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether some of the pod's volumes lose their content with their supervisor.
    fn has_volatile_volumes(&self) -> bool {
        false
    }

    /// Resolves, with a message that says why, once the pod has used more of the node than it may.
    async fn overuse(&self) -> String {
        std::future::pending().await
    }

    /// Kills whatever is left of a run that the status shows as running, with no help from its
    /// sandbox.
    fn kill_leftovers(&self, _container: &ContainerStatus) {}
}

/// Where a runtime says what it does, for `kubectl describe`.
#[async_trait]
pub trait Events: Sync {
    /// Adds an event, which is published when the preparation ends. Its type is Warning if
    /// `warning` is set, and otherwise Normal.
    fn record(&self, warning: bool, reason: &str, message: &str);

    /// Publishes the events at once, before a long wait.
    async fn publish(&self);
}

/// A run that is ready to start.
#[async_trait]
pub trait Prepared: Send {
    /// The digest of its image. Empty if it has none.
    fn image_id(&self) -> String {
        String::new()
    }

    /// Starts the container's command, as the newest revision has it. The run is on record by now,
    /// so an error ends it, with `StartError`.
    async fn start(self: Box<Self>, pod: &Pod, spec: &Container) -> io::Result<Started>;
}

/// A run that has begun.
pub struct Started {
    /// The ID for the container's status, as SCHEME://ID.
    pub container_id: String,
    /// The sandbox that the run's processes share.
    pub sandbox: Box<dyn Sandbox>,
    /// The process of the container's command.
    pub process: Process,
}

/// What the processes of one run share.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// Starts a further process, with the container's environment, user and directory. The text of
    /// an error is shown to whoever asked for the process.
    async fn exec(&self, command: Vec<String>, wiring: Wiring) -> io::Result<Process>;

    /// Kills every process of the run, and waits until none is left.
    async fn close(&self);

    /// Gives the run the requests and limits of this spec. After an error it has the old ones, and
    /// the call is repeated.
    fn resize(&self, _spec: &Container) -> Result<(), String> {
        Ok(())
    }

    /// The file in which the container may have left its termination message.
    fn termination_log(&self) -> &Path;

    /// Why the runtime itself ended the run, such as `OOMKilled`.
    fn termination_reason(&self) -> Option<&'static str> {
        None
    }

    /// What the run uses, if the runtime can tell from the supervisor.
    fn usage(&self) -> Option<Usage> {
        None
    }
}

/// A process in a sandbox.
pub struct Process {
    /// Dropping this kills the process's group, unless the process has exited.
    pub signals: Box<dyn Signals>,
    /// Waits for the process's end.
    pub exit: Box<dyn ExitWatcher>,
    /// Its standard streams.
    pub streams: StreamEnds,
}

/// The ways to end a process. Neither waits for it.
#[async_trait]
pub trait Signals: Send {
    /// Asks it to end, with its stop signal.
    async fn terminate(&mut self);

    /// Kills it.
    async fn kill(&mut self);
}

/// Waits for a process.
#[async_trait]
pub trait ExitWatcher: Send {
    /// Its exit code, or 128 plus its signal. Safe to cancel.
    async fn code(&mut self) -> i32;

    /// Resolves once the rest of the process's group has exited too. It is called only after
    /// [`ExitWatcher::code`] has returned.
    async fn group_gone(&mut self) {}
}
