//! Text from outside, made fit for messages.

use std::error::Error;

/// The longest message that is taken from a peer.
pub const MAX_MESSAGE_BYTES: usize = 1024;

/// At most `bytes` of the text, cut between characters.
pub fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The text as one bounded line with no control characters, so that it cannot forge a log line or
/// drive a terminal.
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

/// A number of bytes for people, such as `1.5 MiB`.
pub fn byte_size(bytes: u64) -> String {
    let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, bits)| bytes >> bits > 0) {
        Some((unit, bits)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << bits) as f64),
        None => format!("{bytes} B"),
    }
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
