//! Moves memcached's slab pages. Before 1.6.24 that gives items a new CAS without any write.

use std::fmt::Write;
use std::sync::LazyLock;
use std::time::Duration;

use memshard_tests::{TestServer, eventually};
use tokio::time::sleep;

use crate::seen::{Event, Seen};

/// Nearly every item is in class 1, with under 1,000 to a page. Nothing is evicted, and no page
/// moves unless it is told to.
pub const OPTIONS: [&str; 6] = ["-n", "1000", "-m", "256", "-o", "slab_automove=0"];

/// Leaves over a page of free chunks. Without them the mover would evict items, not move them.
static MAKE_ROOM: LazyLock<String> = LazyLock::new(|| {
    let (mut sets, mut deletes) = (String::new(), String::new());
    for index in 0..1500 {
        write!(sets, "ms f{index} 1 q\r\nx\r\n").unwrap();
        write!(deletes, "md f{index} q\r\n").unwrap();
    }
    sets + &deletes + "mn"
});

/// Connections are brief, since a lone client that sees one waits as if it were one of several.
pub async fn move_page(server: &TestServer, seen: &Seen) {
    let before = counts(server).await;
    let mut raw = server.raw().await;
    assert_eq!(raw.request(&*MAKE_ROOM).await, "MN");
    let reply = raw.request("slabs reassign 1 0").await;
    drop(raw);
    if reply != "OK" {
        return assert!(reply.starts_with("BUSY"), "slabs reassign: {reply}");
    }
    let mut after = before;
    eventually("a page to move", async || {
        sleep(Duration::from_millis(10)).await;
        after = counts(server).await;
        after[0] > before[0]
    })
    .await;
    seen.add(Event::PageMoved, after[0] - before[0]);
    seen.add(Event::CasRenewed, after[1] - before[1]);
}

async fn counts(server: &TestServer) -> [u64; 2] {
    let stats = server.raw().await.stats().await;
    ["slabs_moved", "slab_reassign_rescues"].map(|name| stats[name].parse().unwrap())
}
