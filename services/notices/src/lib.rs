//! Drains the nodes that AWS is about to shut down.
//!
//! In come messages from an SQS queue. Out go calls to the taint service, and heartbeats and
//! completions of Auto Scaling hooks. The queue is the only state: a message is deleted last, so
//! one whose work was cut short is delivered again, and every step can be repeated.
//!
//! - `consumer` receives messages, keeps each hidden while it is worked on, and deletes it.
//! - `notice` says what a message means, and `plan` what to do about it. Both are pure.
//! - `hooks` carries out a hook, and `events` every other notice.
//! - `taint` calls the taint service, and `aws` calls AWS.

#![warn(missing_docs)]

mod aws;
mod consumer;
mod events;
mod flags;
mod hooks;
mod notice;
mod plan;
mod retry;
mod taint;
mod worker;

use std::sync::Arc;

use farnode_server::{Address, AddressError, Server, ServerError, tls};

use crate::{aws::AwsClient, consumer::QueueConsumer, taint::TaintCaller, worker::NoticeWorker};
pub use crate::{aws::AwsSetupError, flags::AwsNoticesArgs};

/// Why the service could not start, or stopped serving.
#[derive(Debug, thiserror::Error)]
pub enum NoticesError {
    /// The connection to the taint service could leave this machine in plain text.
    #[error("--server")]
    TaintAddress(#[from] AddressError),
    /// The `AWS_*` variables or files cannot be used.
    #[error(transparent)]
    Aws(#[from] AwsSetupError),
    /// The server for health and metrics could not start, or failed.
    #[error(transparent)]
    Server(#[from] ServerError),
}

/// Runs the service until the process is asked to stop. An outage of AWS or of the taint service is
/// no error, and neither is a lack of credentials: the process is then not ready, and tries again.
pub async fn run(args: AwsNoticesArgs) -> Result<(), NoticesError> {
    args.server.check_private(args.common.may_leave_machine())?;
    let aws = AwsClient::new(args.queue_url.clone()).await?;
    let server = Server::start(
        &args.common,
        "farnode-notices",
        Address::loopback(0),
        &[tls::ADMIN],
    )
    .await?;

    let worker = Arc::new(NoticeWorker {
        aws,
        taint: TaintCaller::new(args.server.clone()),
        policy: args.policy(),
    });
    let consumer = QueueConsumer::new(worker.clone(), args.visibility_timeout);
    let health = server.health();
    let work = async {
        tokio::join!(consumer.run(&health), worker.taint.report_health(&health));
    };
    Ok(server.run(work).await?)
}
