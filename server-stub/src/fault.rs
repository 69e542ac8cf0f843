//! Rules that pair a condition on a command with a fault.

use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::command::{Request, is_roster};

/// Which commands a [`Fault`] applies to. Those on a client's [roster](crate#the-roster) match
/// only if its key is named.
///
/// ```
/// use memshard_stub::When;
///
/// let everything = When::any();
/// let anything_on_one_key = When::any().key("user:1");
/// let the_next_delete = When::commands(["delete", "md"]).times(1);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct When {
    names: Option<Vec<String>>,
    key: Option<Vec<u8>>,
    times: usize,
}

impl When {
    /// Every command.
    pub fn any() -> Self {
        Self {
            names: None,
            key: None,
            times: usize::MAX,
        }
    }

    /// Commands with this name on the wire, such as `get` or `ms`.
    pub fn command(name: impl Into<String>) -> Self {
        Self::commands([name])
    }

    /// Commands with any of these names.
    pub fn commands(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            names: Some(names.into_iter().map(Into::into).collect()),
            ..Self::any()
        }
    }

    /// Only commands on this key. Any one key of a multi-key `get` counts, and base64 keys are
    /// decoded first.
    pub fn key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.key = Some(key.as_ref().to_vec());
        self
    }

    /// Only the first `count` matches. The default is all of them.
    pub fn times(mut self, count: usize) -> Self {
        self.times = count;
        self
    }

    fn matches(&self, request: &Request) -> bool {
        let is_named = |names: &Vec<String>| names.iter().any(|n| n.as_bytes() == request.name());
        self.names.as_ref().is_none_or(is_named)
            && match &self.key {
                Some(wanted) => request.command.has_key(|key| key == wanted),
                None => !request.command.has_key(is_roster),
            }
    }
}

/// What happens to a matching command.
///
/// Replies to the connection's earlier commands are sent first. Its later commands wait their
/// turn, and other connections carry on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The command does not run until the trigger is released.
    Hold,
    /// The command runs, but its reply waits until the trigger is released.
    HoldReply,
    /// The command runs after this long, or as soon as the trigger is released.
    Delay(Duration),
    /// The connection closes, and the command does not run.
    Close,
    /// The command runs, and the connection closes without a reply.
    CloseAfterRunning,
    /// The command runs, and the connection closes after this many bytes of the reply.
    TruncateReply(usize),
    /// The command runs, and its reply starts with `??`, as no valid reply does.
    CorruptReply,
    /// The command runs, and these bytes are sent in place of its reply.
    ReplaceReply(Vec<u8>),
}

/// The handle of an injected fault. Dropping it is the same as [`release`](Self::release).
#[derive(Debug)]
#[must_use = "dropping a trigger removes its fault"]
pub struct Trigger {
    count: watch::Sender<usize>,
    release: CancellationToken,
}

impl Trigger {
    /// Waits until the fault has met a command. If the fault lets the command run first, it has
    /// run by then.
    pub async fn fired(&self) {
        self.fired_times(1).await;
    }

    /// Waits until the fault has met `count` commands.
    pub async fn fired_times(&self, count: usize) {
        // `self` holds a sender, so the channel cannot close.
        let _ = self.count.subscribe().wait_for(|&n| n >= count).await;
    }

    /// How many commands the fault has met.
    pub fn count(&self) -> usize {
        *self.count.borrow()
    }

    /// Lets go of whatever is held, and removes the fault.
    pub fn release(&self) {
        self.release.cancel();
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        self.release();
    }
}

/// The server's end of a [`Trigger`].
#[derive(Clone)]
pub(crate) struct Firing {
    pub fault: Fault,
    count: watch::Sender<usize>,
    release: CancellationToken,
}

impl Firing {
    pub fn announce(&self) {
        self.count.send_modify(|count| *count += 1);
    }

    pub async fn released(&self) {
        self.release.cancelled().await;
    }
}

#[derive(Default)]
pub(crate) struct Rules(Vec<(When, Firing)>);

impl Rules {
    pub fn add(&mut self, when: When, fault: Fault) -> Trigger {
        let firing = Firing {
            fault,
            count: watch::Sender::new(0),
            release: CancellationToken::new(),
        };
        let trigger = Trigger {
            count: firing.count.clone(),
            release: firing.release.clone(),
        };
        self.0.push((when, firing));
        trigger
    }

    /// Finds the oldest rule for `request` and uses up one of its matches.
    pub fn matching(&mut self, request: &Request) -> Option<Firing> {
        self.0
            .retain(|(when, firing)| when.times > 0 && !firing.release.is_cancelled());
        let (when, firing) = self.0.iter_mut().find(|(when, _)| when.matches(request))?;
        when.times -= 1;
        Some(firing.clone())
    }
}
