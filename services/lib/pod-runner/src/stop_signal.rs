//! Parses a stop signal, as images and manifests write it.

use rustix::process::Signal;

/// Linux's signals, from 1 on.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// The real-time signals as glibc numbers them, which is what images mean.
const REAL_TIME_MIN: i32 = 34;
const REAL_TIME_MAX: i32 = 64;

/// Reads `SIGQUIT`, `quit`, `3` or `SIGRTMIN+3`. No text means SIGTERM.
#[allow(unsafe_code)]
pub fn parse(text: &str) -> Option<Signal> {
    let text = text.trim().to_ascii_uppercase();
    let name = match text.strip_prefix("SIG").unwrap_or(&text) {
        "IOT" => "ABRT",
        "CLD" => "CHLD",
        "POLL" => "IO",
        name => name,
    };
    let offset = |rest: &str| {
        if rest.is_empty() {
            Some(0)
        } else {
            rest.parse::<i8>().ok().map(i32::from)
        }
    };

    let number = if text.is_empty() {
        Signal::TERM.as_raw()
    } else if let Some(rest) = name.strip_prefix("RTMIN") {
        REAL_TIME_MIN + offset(rest)?
    } else if let Some(rest) = name.strip_prefix("RTMAX") {
        REAL_TIME_MAX + offset(rest)?
    } else if let Some(index) = NAMES.iter().position(|known| *known == name) {
        index as i32 + 1
    } else {
        name.parse().ok()?
    };
    if !(1..=REAL_TIME_MAX).contains(&number) {
        return None;
    }

    // SAFETY: the number is a signal's, and it goes only to containers, never to this process's
    // libc.
    Some(unsafe { Signal::from_raw_unchecked(number) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_parse_as_images_write_them() {
        for (text, number) in [
            ("", 15),
            ("SIGQUIT", 3),
            ("winch", 28),
            ("2", 2),
            ("SIGPOLL", 29),
            ("SIGRTMIN+3", 37),
            ("RTMAX-1", 63),
        ] {
            assert_eq!(parse(text).map(Signal::as_raw), Some(number), "{text}");
        }
        for bad in ["SIG", "0", "-9", "65", "SIGSTOPP", "RTMAX+1"] {
            assert!(parse(bad).is_none(), "{bad}");
        }
    }
}
