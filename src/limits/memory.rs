//! The process's memory budget: who holds how much, who may have more, and who has to go.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;

use super::account::network;

/// A player in ordinary play stays below this.
const LARGE: usize = 256 * 1024;
/// Whoever is told to go frees its memory only in its next turn. Once the budget is overdrawn by
/// this much, or by an eighth if that is more, whatever grows has to go too.
const OVERDRAFT: usize = 32 << 20;

/// Tells the owner of a charge to end and free its memory.
type Shed = Box<dyn FnOnce() + Send>;

pub struct Memory(Mutex<Budget>);

/// Decides how much of a tight budget a client may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seniority {
    Newcomer,
    /// It has been served before, so the last tenth of the budget is for it too.
    Playing,
}

/// What one session, connection or body counts for, until it is dropped.
pub struct Charge {
    memory: Arc<Memory>,
    /// `None` for memory that the process holds for all clients.
    network: Option<IpAddr>,
    bytes: usize,
    /// Its key in [`Budget::sheddable`].
    id: Option<u64>,
}

#[derive(Default)]
struct Budget {
    limit: usize,
    used: usize,
    /// The part of `used` whose owners have been told to go.
    leaving: usize,
    networks: HashMap<IpAddr, Holding>,
    sheddable: HashMap<u64, Sheddable>,
    last_id: u64,
    /// These three index the sheddable charges that have not been told to go.
    networks_by_size: BTreeSet<(usize, IpAddr)>,
    by_size: BTreeSet<(IpAddr, usize, u64)>,
    held_by_age: BTreeSet<(Instant, u64)>,
    /// These are called once the lock is released.
    to_shed: Vec<Shed>,
}

#[derive(Clone, Copy, Default)]
struct Holding {
    total: usize,
    sheddable: usize,
}

struct Sheddable {
    network: IpAddr,
    bytes: usize,
    held_since: Option<Instant>,
    /// `None` once its owner has been told to go.
    shed: Option<Shed>,
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Budget { limit, ..Budget::default() })))
    }

    pub fn limit(&self) -> usize {
        self.0.lock().limit
    }

    pub fn used(&self) -> usize {
        self.0.lock().used
    }

    pub fn set_limit(&self, limit: usize) {
        self.update(|budget| {
            budget.limit = limit;
            budget.shed_excess();
        });
    }

    pub fn has_spare(&self) -> bool {
        let budget = self.0.lock();
        budget.used < budget.limit / 5 * 3
    }

    pub fn is_tight(&self) -> bool {
        let budget = self.0.lock();
        budget.used >= budget.tight()
    }

    pub fn has_room(&self, address: IpAddr, seniority: Seniority) -> bool {
        self.0.lock().has_room(network(address), seniority)
    }

    /// Says whether a client may start more work, after shedding a bigger user if that is needed.
    pub fn make_room(&self, address: IpAddr, seniority: Seniority) -> bool {
        self.update(|budget| budget.make_room(network(address), seniority))
    }

    pub fn charge(self: &Arc<Self>, address: IpAddr, bytes: usize) -> Charge {
        self.charge_network(Some(network(address)), bytes)
    }

    /// Counts memory that is held for all clients and has a bound of its own.
    pub fn charge_shared(self: &Arc<Self>, bytes: usize) -> Charge {
        self.charge_network(None, bytes)
    }

    fn charge_network(self: &Arc<Self>, network: Option<IpAddr>, bytes: usize) -> Charge {
        let mut charge = Charge { memory: self.clone(), network, bytes: 0, id: None };
        charge.set(bytes);
        charge
    }

    fn update<T>(&self, change: impl FnOnce(&mut Budget) -> T) -> T {
        let mut budget = self.0.lock();
        let result = change(&mut budget);
        let to_shed = std::mem::take(&mut budget.to_shed);
        drop(budget);
        for shed in to_shed {
            tracing::warn!("`memory` is running out: a held session or the biggest user is shed");
            shed();
        }
        result
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Counts `bytes` that nobody else can free, and says whether the owner may keep that much.
    pub fn set(&mut self, bytes: usize) -> bool {
        if bytes == self.bytes && self.id.is_none() {
            return true;
        }
        let before = std::mem::replace(&mut self.bytes, bytes);
        // The callback may own other charges, so it is dropped outside the lock.
        let (may_keep, _withdrawn) = self.memory.update(|budget| {
            let withdrawn = self.id.take().map(|id| budget.withdraw(id));
            budget.resize(self.network, before, bytes);
            budget.shed_excess();
            (bytes <= before || bytes < LARGE || budget.staying() <= budget.limit, withdrawn)
        });
        may_keep
    }

    /// Counts `bytes` that the owner frees by ending when `shed` is called. `held_since` is set for
    /// a session whose player is away. It gives false if the owner has to go now.
    pub fn set_sheddable(
        &mut self,
        bytes: usize,
        held_since: Option<Instant>,
        shed: impl FnOnce() + Send + 'static,
    ) -> bool {
        let Some(network) = self.network else { return self.set(bytes) };
        let before = std::mem::replace(&mut self.bytes, bytes);
        self.memory.update(|budget| {
            let shed = match self.id {
                Some(id) => budget.withdraw(id).shed,
                None => Some(Box::new(shed) as Shed),
            };
            budget.resize(self.network, before, bytes);
            let id = budget.offer(self.id, Sheddable { network, bytes, held_since, shed });
            self.id = Some(id);
            budget.shed_excess();
            if bytes > before && budget.is_overdrawn() {
                budget.shed(id);
            }
            budget.sheddable[&id].shed.is_some()
        })
    }

    /// Moves the charge to another client, as when a balancer's connection names one.
    pub fn assign(&mut self, address: IpAddr) {
        if self.network != Some(network(address)) {
            let bytes = self.bytes;
            self.set(0);
            self.network = Some(network(address));
            self.set(bytes);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl Budget {
    fn tight(&self) -> usize {
        self.limit / 5 * 4
    }

    fn staying(&self) -> usize {
        self.used - self.leaving
    }

    fn is_overdrawn(&self) -> bool {
        self.used > self.limit.saturating_add(OVERDRAFT.max(self.limit / 8))
    }

    fn holding(&self, network: IpAddr) -> Holding {
        self.networks.get(&network).copied().unwrap_or_default()
    }

    /// One address alone gets to 80% with newcomers and to 86% with those who are playing, which
    /// leaves room for a newcomer from any other address.
    fn has_room(&self, network: IpAddr, seniority: Seniority) -> bool {
        if self.used < self.tight() {
            return true;
        }
        let share = match seniority {
            Seniority::Newcomer => (self.limit / 10 * 9).saturating_sub(self.staying()),
            Seniority::Playing => self.limit.saturating_sub(self.staying()).saturating_mul(6),
        };
        self.holding(network).total < share && !self.is_overdrawn()
    }

    fn make_room(&mut self, network: IpAddr, seniority: Seniority) -> bool {
        loop {
            if self.has_room(network, seniority) {
                return true;
            }
            if self.is_overdrawn() {
                return false;
            }
            if self.staying() < self.tight() {
                return true;
            }
            match self.heavy_user(network) {
                Some(id) => self.shed(id),
                None => return false,
            }
        }
    }

    /// Sheds held sessions while memory is tight, and any session while it is used up.
    fn shed_excess(&mut self) {
        while self.staying() >= self.tight() {
            let victim = match self.held_by_age.first() {
                Some(&(_, oldest)) => Some(self.held_or_heavier(oldest)),
                None if self.staying() > self.limit => self.biggest(),
                None => None,
            };
            let Some(victim) = victim else { return };
            self.shed(victim);
        }
    }

    /// A held session stays if a connected heavy user is bigger.
    fn held_or_heavier(&self, held: u64) -> u64 {
        let is_bigger = |id: &u64| {
            let heavy = &self.sheddable[id];
            heavy.held_since.is_none() && heavy.bytes > self.sheddable[&held].bytes
        };
        self.heavy_user(self.sheddable[&held].network).filter(is_bigger).unwrap_or(held)
    }

    /// The biggest charge of the address that has the most to shed.
    fn biggest(&self) -> Option<u64> {
        let &(_, network) = self.networks_by_size.last()?;
        let &(_, _, id) = self.by_size.range(..=(network, usize::MAX, u64::MAX)).next_back()?;
        Some(id)
    }

    /// The biggest charge, if it is so far from ordinary play that it should make way for a client
    /// at `rival`. Ordinary players stay, or an honest crowd would keep pushing itself out.
    fn heavy_user(&self, rival: IpAddr) -> Option<u64> {
        let id = self.biggest()?;
        let Sheddable { network, bytes, .. } = self.sheddable[&id];
        let sheddable = self.holding(network).sheddable;
        let is_heavy = if rival == network {
            bytes >= LARGE
        } else {
            sheddable > self.holding(rival).total && (bytes >= LARGE || sheddable >= self.limit / 8)
        };
        is_heavy.then_some(id)
    }

    fn shed(&mut self, id: u64) {
        let mut charge = self.withdraw(id);
        self.to_shed.extend(charge.shed.take());
        self.offer(Some(id), charge);
    }

    fn resize(&mut self, network: Option<IpAddr>, before: usize, after: usize) {
        self.used = self.used - before + after;
        let Some(network) = network else { return };
        let mut holding = match self.networks.entry(network) {
            Entry::Occupied(holding) => holding,
            Entry::Vacant(vacant) => vacant.insert_entry(Holding::default()),
        };
        holding.get_mut().total = holding.get().total - before + after;
        if holding.get().total == 0 {
            holding.remove();
        }
    }

    fn offer(&mut self, id: Option<u64>, charge: Sheddable) -> u64 {
        let id = id.unwrap_or_else(|| {
            self.last_id += 1;
            self.last_id
        });
        if charge.shed.is_some() {
            self.by_size.insert((charge.network, charge.bytes, id));
            self.held_by_age.extend(charge.held_since.map(|since| (since, id)));
            self.rank(charge.network, 0, charge.bytes);
        } else {
            self.leaving += charge.bytes;
        }
        self.sheddable.insert(id, charge);
        id
    }

    fn withdraw(&mut self, id: u64) -> Sheddable {
        let charge = self.sheddable.remove(&id).expect("a charge with an id has been offered");
        if charge.shed.is_some() {
            self.by_size.remove(&(charge.network, charge.bytes, id));
            if let Some(since) = charge.held_since {
                self.held_by_age.remove(&(since, id));
            }
            self.rank(charge.network, charge.bytes, 0);
        } else {
            self.leaving -= charge.bytes;
        }
        charge
    }

    fn rank(&mut self, network: IpAddr, before: usize, after: usize) {
        let Some(holding) = self.networks.get_mut(&network) else { return };
        self.networks_by_size.remove(&(holding.sheddable, network));
        holding.sheddable = holding.sheddable - before + after;
        if holding.sheddable > 0 {
            self.networks_by_size.insert((holding.sheddable, network));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const KIB: usize = 1024;
    const MIB: usize = 1024 * KIB;

    /// A budget of 10 MiB, which notes the names of the charges that it sheds.
    struct Scene {
        memory: Arc<Memory>,
        shed: Arc<Mutex<Vec<usize>>>,
    }

    impl Scene {
        fn new() -> Self {
            Self { memory: Memory::new(10 * MIB), shed: Arc::default() }
        }

        fn session(&self, name: usize, host: u8, bytes: usize, held: Option<Instant>) -> Charge {
            let (mut charge, shed) = (self.memory.charge(address(host), 0), self.shed.clone());
            charge.set_sheddable(bytes, held, move || shed.lock().push(name));
            charge
        }

        fn shed(&self) -> Vec<usize> {
            self.shed.lock().clone()
        }
    }

    fn address(host: u8) -> IpAddr {
        [192, 0, 2, host].into()
    }

    #[test]
    fn held_sessions_go_oldest_first_and_no_more_than_must() {
        let (scene, now) = (Scene::new(), Instant::now());
        let since = |name| Some(now + Duration::from_secs(name as u64));
        let _held = [2, 0, 1].map(|name| scene.session(name, 1, 2 * MIB, since(name)));
        let _playing = scene.memory.charge(address(2), 5 * MIB);
        assert_eq!(scene.shed(), [0, 1]);
    }

    #[test]
    fn a_hoarder_goes_before_a_held_session() {
        let scene = Scene::new();
        let _held = scene.session(0, 1, 16 * KIB, Some(Instant::now()));
        let _hoarder = scene.session(1, 2, 8 * MIB, None);
        assert_eq!(scene.shed(), [1]);
    }

    #[test]
    fn an_address_with_many_small_hoards_goes_before_one_large_upload() {
        let scene = Scene::new();
        let _hoards: Vec<_> =
            (1..=90).map(|name| scene.session(name, 1, 100 * KIB, None)).collect();
        let _upload = scene.session(0, 2, 2 * MIB, None);
        assert!(scene.shed().len() == 9 && !scene.shed().contains(&0));
        assert!(scene.memory.make_room(address(3), Seniority::Newcomer));
        assert!(!scene.memory.make_room(address(1), Seniority::Newcomer));
    }

    #[test]
    fn a_large_hoard_makes_way_for_a_newcomer_at_its_own_address() {
        let scene = Scene::new();
        let _hoards = [scene.session(0, 1, 4 * MIB, None), scene.session(1, 1, 5 * MIB, None)];
        assert!(scene.memory.make_room(address(1), Seniority::Newcomer));
        assert!(scene.memory.make_room(address(1), Seniority::Newcomer));
        assert_eq!(scene.shed(), [1]);
    }

    #[test]
    fn one_address_cannot_take_the_room_of_the_others() {
        let (memory, mut crowd) = (Memory::new(10 * MIB), Vec::new());
        for seniority in [Seniority::Newcomer, Seniority::Playing] {
            while memory.make_room(address(1), seniority) {
                crowd.push(memory.charge(address(1), 8 * KIB));
            }
            assert!(memory.is_tight() && memory.make_room(address(2), Seniority::Newcomer));
        }
        drop(crowd);
        assert!(memory.used() == 0 && memory.0.lock().networks.is_empty());
    }

    #[test]
    fn an_honest_crowd_does_not_push_itself_out() {
        let scene = Scene::new();
        let _crowd: Vec<_> =
            (0..240).map(|name| scene.session(name, name as u8, 40 * KIB, None)).collect();
        assert!(!scene.memory.make_room(address(255), Seniority::Newcomer));
        assert!(scene.shed().is_empty());
    }

    #[test]
    fn nothing_grows_while_those_who_were_shed_overdraw_the_budget() {
        let scene = Scene::new();
        let slow_to_leave = scene.session(0, 1, 50 * MIB, None);
        let _grower = scene.session(1, 2, 16 * KIB, None);
        assert_eq!(scene.shed(), [0, 1]);
        drop(slow_to_leave);
        assert!(scene.memory.make_room(address(2), Seniority::Newcomer));
    }
}
