//! What every step of one `farnode dev` shares.

use std::{path::PathBuf, sync::Arc};

use crate::{args::DevArgs, janitor::Janitor, progress::StartupProgress, workspace::Workspace};

/// With `--remote`, the name of the node that stands for the second cluster, of that node's
/// provider, and of the second cluster's directory in the workspace.
pub const REMOTE: &str = "remote";

pub struct DevContext {
    pub args: DevArgs,
    /// This program, whose subcommands are the services.
    pub farnode: PathBuf,
    // Fields are dropped in order, so the workspace stays locked until the janitor is done.
    pub janitor: Arc<Janitor>,
    pub workspace: Workspace,
    pub progress: StartupProgress,
}
