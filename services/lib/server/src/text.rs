//! Text from outside, made fit for messages.

use std::{error::Error, fmt::Display, io::Write};

/// The longest message that is taken from a peer.
pub const MAX_MESSAGE_BYTES: usize = 1024;

/// At most `bytes` of the text, cut between characters.
pub fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The text as one bounded line with no control characters, so that it cannot forge a log line or drive a terminal.
pub fn one_line(text: &str) -> String {
    clip(text.trim(), MAX_MESSAGE_BYTES).replace(char::is_control, " ")
}

/// An error with its causes, on one line. A cause that the text already holds is not repeated.
pub fn causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| (*cause).source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    one_line(&text)
}

/// A gRPC status for people: its message, or else what its code means.
pub fn status(status: &tonic::Status) -> String {
    one_line(if status.message().is_empty() {
        status.code().description()
    } else {
        status.message()
    })
}

/// Prints a line. A reader that has left, as `head` does, is no error, and must not keep a command from cleaning up.
pub fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_text_becomes_one_bounded_line() {
        assert_eq!(one_line("a\nERROR b\x1b[2J\n"), "a ERROR b [2J");
        assert_eq!(one_line(&"€".repeat(1000)).len(), 1023);
    }
}
