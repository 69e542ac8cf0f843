//! The stub and real memcached give the same replies to the same commands.
//!
//! The stub follows memcached 1.6.18. Other releases differ in meta commands, error lines and
//! the numbering of CAS tokens, so against them only the rest is compared.
//!
//! `PROPTEST_CASES` sets the number of sequences.

use std::cell::RefCell;
use std::env;
use std::time::Instant;

use memshard_tests::{Backend, Memcached, RawConnection, ServerOptions};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tokio::runtime;

use super::sequences::{ITEM_SIZE_LIMIT, KEYS, Step, TOKEN, step};

#[test]
#[ignore = "needs memcached"]
fn replies_match_memcached() {
    compare(false);
}

#[test]
#[ignore = "needs memcached"]
fn replies_match_memcached_without_cas() {
    compare(true);
}

fn compare(without_cas: bool) {
    let runtime = runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.unwrap();
    let (stub, memcached) = runtime.block_on(async {
        let options = ServerOptions {
            item_size_limit: Some(ITEM_SIZE_LIMIT),
            without_cas,
        };
        // A counter is rewritten in place only if no background thread is looking at it.
        let memcached = Memcached::builder()
            .item_size_limit(ITEM_SIZE_LIMIT)
            .args(["-o", "no_lru_maintainer,no_lru_crawler"])
            .args(without_cas.then_some("-C"));
        (
            Backend::Stub.server_with(options).await,
            memcached.start().await,
        )
    });
    let sides = [stub.address(), memcached.address()];
    let sides = RefCell::new(sides.map(|address| runtime.block_on(Side::open(address))));

    let version = runtime.block_on(sides.borrow_mut()[1].raw.request("version"));
    let is_another_release = version != "VERSION 1.6.18";
    for side in sides.borrow_mut().iter_mut() {
        side.hides_numbers = is_another_release;
    }

    let mut runner = TestRunner::new(Config {
        cases: env::var("PROPTEST_CASES").map_or(100, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(11211),
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&vec(step(is_another_release), 1..60), |steps| {
        runtime.block_on(run_on_both(&mut sides.borrow_mut(), &steps))
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

async fn run_on_both([stub, real]: &mut [Side; 2], steps: &[Step]) -> Result<(), TestCaseError> {
    let started = Instant::now();
    tokio::join!(stub.reset(), real.reset());
    for step in steps {
        let (ours, theirs) = tokio::join!(stub.run(step), real.run(step));
        // memcached's clock can trail by two seconds.
        let slack = started.elapsed().as_secs() + 3;
        prop_assert!(
            ours.len() == theirs.len() && ours.iter().zip(&theirs).all(|w| agree(w, slack)),
            "{:?}: the stub said {:?} and memcached {:?}",
            step.text,
            ours.join(" "),
            theirs.join(" "),
        );
    }
    Ok(())
}

/// Whether two words are the same, or are times within `slack` seconds of each other.
fn agree((ours, theirs): (&String, &String), slack: u64) -> bool {
    let seconds = |word: &str, flag| {
        let seconds: u32 = word.strip_prefix(flag)?.parse().ok()?;
        // For an item that has just been expired, memcached reports a wrapped negative number.
        Some(u64::try_from(seconds.cast_signed()).unwrap_or(0))
    };
    let are_close = |flag| {
        let both = seconds(ours, flag).zip(seconds(theirs, flag));
        both.is_some_and(|(ours, theirs)| ours.abs_diff(theirs) <= slack)
    };
    ours == theirs || are_close('t') || are_close('l')
}

/// One server, with its CAS tokens counted from the start of the sequence.
struct Side {
    raw: RawConnection,
    hides_numbers: bool,
    first_token: u64,
    latest_tokens: [u64; KEYS.len()],
}

impl Side {
    async fn open(address: String) -> Self {
        Self {
            raw: RawConnection::open(address).await,
            hides_numbers: false,
            first_token: 0,
            latest_tokens: [0; KEYS.len()],
        }
    }

    async fn reset(&mut self) {
        for key in KEYS {
            self.raw.request(format!("delete {key}")).await;
        }
        // The first store keeps even the token before `first_token` above 0.
        self.raw.set("clock", "").await;
        let reply = self.raw.request("ms clock 0 c\r\n").await;
        self.first_token = reply.strip_prefix("HD c").unwrap().parse().unwrap();
        self.latest_tokens.fill(self.first_token);
    }

    /// The words of every reply to `step`.
    async fn run(&mut self, step: &Step) -> Vec<String> {
        let latest = self.latest_tokens[step.key];
        let token = (step.token_offset).map_or(0, |offset| latest.saturating_add_signed(offset));
        let text = step.text.replace(TOKEN, &token.to_string());
        let mut reply = self.raw.request(format!("{text}\r\nmn")).await;
        let mut words = Vec::new();
        while reply != "MN" {
            for line in reply.split("\r\n") {
                for (place, word) in line.split(' ').enumerate() {
                    let is_gets_token = line.starts_with("VALUE ") && place == 4;
                    let token = word.strip_prefix(if is_gets_token { "" } else { "c" });
                    words.push(match token.and_then(|token| token.parse().ok()) {
                        Some(token @ 1..) => {
                            self.latest_tokens[step.key] = token;
                            let number = (!self.hides_numbers).then(|| token - self.first_token);
                            format!("token+{}", number.unwrap_or(0))
                        }
                        _ => word.to_owned(),
                    });
                }
                words.push("\r\n".to_owned());
            }
            reply = self.raw.reply().await;
        }
        words
    }
}
