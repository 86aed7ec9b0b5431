//! The checks that the rules of `docs/commits.md` rest on, by name.
//!
//! A server always makes all of them. The simulation switches off one at a time, to show that it
//! notices the loss of each.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Safeguard {
    /// The collector keeps a replaced version's slot occupied for a lease.
    SlotLease,
    /// A committer whose view of the head is older than the lease confirms its commit.
    ConfirmHead,
    /// A committer that finds its slot taken looks whether the manifest there is its own.
    OutcomeLookup,
    /// The collector leaves a file that no version names for a grace period.
    OrphanGrace,
    /// A commit is refused if a sweep may have deleted its files.
    OrphanFence,
    /// A version behind the fence cannot be restored, or be given a tag or a branch.
    VersionFence,
    /// A direct client's change is refused if versions that it had to check are gone.
    HistoryCheck,
    /// A rewrite commits only if the fragments that it replaces are unchanged.
    RewriteCondition,
    /// An update, delete or merge commits only if the fragments that it changes are unchanged.
    MutationCondition,
    /// A merge commits only if no row with one of its keys has arrived.
    KeyCondition,
}

#[cfg(test)]
impl Safeguard {
    pub const ALL: [Self; 10] = [
        Self::SlotLease,
        Self::ConfirmHead,
        Self::OutcomeLookup,
        Self::OrphanGrace,
        Self::OrphanFence,
        Self::VersionFence,
        Self::HistoryCheck,
        Self::RewriteCondition,
        Self::MutationCondition,
        Self::KeyCondition,
    ];
}
