//! The two ways in which a WebSocket carries streams. Both are turned into SPDY's frames, so that
//! the same handlers and limits serve every client.
//!
//! - `channels`: each message begins with the number of its stream.
//! - `tunnel`: the messages are the bytes of a SPDY connection.
//!
//! `socket` has the messages themselves.

pub mod channels;
pub mod socket;
pub mod tunnel;
