//! Extended resources, and the devices behind them.
//!
//! A resource whose name is the `kind` of one of the machine's CDI files is that kind's devices. Any
//! other is only a count, which the scheduler keeps to.
//!
//! ```text
//! provider:    CDI files ─▶ cdi ─▶ offer ─▶ cdi.json
//! supervisor:  cdi.json ─▶ allocation ─▶ the edits to each container's configuration
//! ```

pub mod allocation;
pub mod cdi;
pub mod offer;
