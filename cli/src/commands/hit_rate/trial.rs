//! One row: store, read, add servers under traffic, read again, and tidy up.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use memshard::{Builder, Bytes, Client};
use memshard_ring::{Placement, Scheme, Tally};
use tokio::sync::RwLock;
use tokio::time::sleep;

use super::experiment::{Case, Experiment};
use super::keys::{BATCH_KEYS, Keys, batches};
use super::report::Row;
use super::traffic::{Reads, Traffic};
use crate::connection::{connect, connect_directly, layout};
use crate::roster::is_same_layout;
use crate::testbed::Testbed;

/// Over the counted keys: one to store them, and two to read them.
pub const PASSES: u64 = 3;
const DEPLOYED_CLIENTS: usize = 3;
const CALLERS: usize = 6;
/// How much traffic follows each step of a change.
const CALLS_PER_STEP: u64 = 750;
/// A change takes under ten seconds unless servers keep failing.
const LONGEST_CHANGE: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub struct Trial<'a> {
    experiment: &'a Experiment,
    case: Case,
    /// With stubs of its own, because a client that shares a server cannot change its list at once.
    testbed: Testbed,
    from: Placement,
    to: Placement,
    keys: Keys,
    /// Private, so that no application's roster is touched.
    fleet: String,
}

impl<'a> Trial<'a> {
    pub async fn new(experiment: &'a Experiment, case: Case) -> Result<Self> {
        let testbed = experiment.testbed.with_new_stubs().await?;
        let to = testbed.placement(&case.scheme)?;
        let first = to.servers()[..experiment.servers].to_vec();
        Ok(Trial {
            from: Placement::new(case.scheme.clone(), first)?,
            to,
            keys: Keys::new(testbed.key_prefix("hit-rate"), experiment.keys),
            fleet: format!("hit-rate-{:016x}", fastrand::u64(..)),
            experiment,
            case,
            testbed,
        })
    }

    pub async fn run(self) -> Result<Row> {
        let mut clients = Vec::new();
        let row = self.measure(&mut clients).await;
        // A client that is still open would put the roster back.
        for client in clients {
            client.into_inner().close().await;
        }
        // This also finds an old server that died midway, which a handover takes for misses.
        let tidied = self.tidy_up().await;
        row.and_then(|row| tidied.map(|()| row))
    }

    fn builder(&self) -> Builder {
        let builder = self.experiment.builder.clone().fleet(&self.fleet);
        match (self.case.handover, &self.case.scheme) {
            (true, Scheme::Ring) => builder,
            (handover, _) => builder.shared(!handover),
        }
    }

    async fn measure(&self, clients: &mut Vec<RwLock<Client>>) -> Result<Row> {
        let first = connect(self.builder(), &self.from).await?;
        clients.push(RwLock::new(first.clone()));
        self.store(&first).await?;
        let before = self.hit_rate(&first).await?;
        while self.case.deploy && clients.len() < DEPLOYED_CLIENTS {
            clients.push(RwLock::new(connect(self.builder(), &self.from).await?));
        }
        let live = self.change_under_traffic(clients).await?;

        let client = clients[0].read().await.clone();
        let earlier_reads = reads_by_server(&client);
        let after = self.hit_rate(&client).await?;
        let reads = reads_by_server(&client).into_iter().zip(earlier_reads);
        let most_reads = reads.map(|(now, earlier)| now - earlier).max().unwrap_or(0);

        let mut tally = Tally::new(&self.from, &self.to);
        for index in self.keys.counted() {
            tally.add(self.keys.key(index).as_bytes())?;
        }
        let plan = tally.plan();
        let ideal_shares = plan.after.iter().map(|share| share.ideal);
        Ok(Row {
            scheme: self.to.scheme().name().to_owned(),
            handover: self.case.handover,
            deploy: self.case.deploy,
            clients: clients.len(),
            before,
            during: (self.case.deploy).then(|| live.hits as f64 / live.all as f64),
            after,
            live_reads: live.all,
            stale_reads: live.stale,
            moved: plan.moved,
            ideal_moved: plan.ideal_moved,
            busiest_share: most_reads as f64 / f64::from(self.experiment.keys),
            ideal_busiest_share: ideal_shares.fold(0.0, f64::max),
        })
    }

    async fn store(&self, client: &Client) -> Result<()> {
        let keys = &self.keys;
        for batch in batches(keys.all()) {
            self.experiment.check_running()?;
            self.experiment.count_done(batch.len());
            let entries =
                Vec::from_iter(batch.map(|index| (keys.key(index), keys.value(index, 0))));
            for stored in client.set_many(entries, keys.ttl()).await {
                stored?;
            }
        }
        Ok(())
    }

    async fn hit_rate(&self, client: &Client) -> Result<f64> {
        let mut hits = 0;
        for batch in batches(self.keys.counted()) {
            self.experiment.check_running()?;
            self.experiment.count_done(batch.len());
            let keys = Vec::from_iter(batch.clone().map(|index| self.keys.key(index)));
            for (index, found) in batch.zip(client.get_many::<Bytes>(keys).await) {
                let Some(value) = found? else { continue };
                self.keys.version(index, &value, 0)?;
                hits += 1;
            }
        }
        Ok(f64::from(hits) / f64::from(self.experiment.keys))
    }

    async fn change_under_traffic(&self, clients: &[RwLock<Client>]) -> Result<Reads> {
        let traffic = Traffic::new(&self.keys);
        let callers = (0..CALLERS).map(|caller| traffic.call(&clients[caller % clients.len()]));
        let change = async {
            let changed = self.change(clients, &traffic).await;
            traffic.end();
            changed
        };
        let (called, changed) = tokio::join!(join_all(callers), change);
        called.into_iter().collect::<Result<()>>().and(changed)?;
        Ok(traffic.reads())
    }

    async fn change(&self, clients: &[RwLock<Client>], traffic: &Traffic<'_>) -> Result<()> {
        let experiment = self.experiment;
        let pause = || experiment.unless_stopped(traffic.wait_for_calls(CALLS_PER_STEP));
        if self.case.deploy {
            for client in clients {
                let new = connect(self.builder(), &self.to).await?;
                let old = std::mem::replace(&mut *client.write().await, new);
                old.close().await;
                pause().await?;
            }
        } else {
            // So that there are replaced values by the time of the change.
            pause().await?;
            let client = clients[0].read().await.clone();
            let changing = client.set_servers(layout(&self.to));
            experiment.unless_stopped(changing).await??;
        }
        let started = Instant::now();
        for client in clients {
            while !is_same_layout(&client.read().await.placement(), &self.to) {
                ensure!(
                    started.elapsed() < LONGEST_CHANGE && !traffic.has_ended(),
                    "the longer list did not come into force"
                );
                experiment.unless_stopped(sleep(LOOK_EVERY)).await?;
            }
        }
        pause().await
    }

    /// Goes on after a failure, so that one dead server leaves nothing on the others.
    async fn tidy_up(&self) -> Result<()> {
        let mut held = vec![Vec::new(); self.to.servers().len()];
        if self.testbed.stub_count() == held.len() {
            return Ok(());
        }
        for index in self.keys.all() {
            let key = self.keys.key(index);
            let (old, new) = (
                self.from.owner(key.as_bytes())?,
                self.to.owner(key.as_bytes())?,
            );
            held[old].push(index);
            if new != old {
                held[new].push(index);
            }
        }
        let mut result = Ok(());
        for (server, held) in held.iter().enumerate() {
            if !self.testbed.is_stub(server) {
                let address = &self.to.servers()[server].endpoints()[0].address;
                let client = connect_directly(&self.experiment.builder, address).await?;
                result = result.and(self.delete_from(&client, held).await);
                client.close().await;
            }
        }
        result
    }

    async fn delete_from(&self, server: &Client, held: &[u32]) -> Result<()> {
        // The roster goes first, because it alone never expires.
        let roster = format!("memshard:own:roster:{}", self.fleet);
        server.delete(roster).await?;
        for batch in held.chunks(BATCH_KEYS as usize) {
            let keys = Vec::from_iter(batch.iter().map(|&index| self.keys.key(index)));
            for deleted in server.delete_many(keys).await {
                deleted?;
            }
        }
        Ok(())
    }
}

fn reads_by_server(client: &Client) -> Vec<u64> {
    let servers = client.snapshot().into_iter();
    servers.map(|server| server.hits + server.misses).collect()
}
