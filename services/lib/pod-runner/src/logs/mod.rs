//! Containers' logs: the supervisor writes them, and the provider reads them.

mod file;
mod reader;

pub use file::RunLog;
pub use reader::serve;
