//! The six calls to AWS.
//!
//! `client` signs and sends each, with `credentials`, to one of the `endpoints`. `sqs`,
//! `auto_scaling` and `ec2` give the calls their shapes. `host` lends this machine's files, network
//! and programs to reqsign, which finds credentials and computes signatures.
//!
//! No error here quotes an answer, beyond its code. AWS's messages repeat parts of the request,
//! among them the session's token and the hook's.

mod auto_scaling;
mod client;
mod credentials;
mod ec2;
mod endpoints;
mod error;
mod host;
mod sqs;

pub use auto_scaling::HookState;
pub use client::AwsClient;
pub use endpoints::QueueUrl;
pub use error::AwsSetupError;
pub use sqs::{LONGEST_POLL, QueueMessage};
