/* The mailboxes of kernels/cuda/comm/mailbox.cuh, for Spin. tests/system/test_mailbox_model.py runs it.
 *
 * A word holds the number of the round that stored it. Within a round, a rank's stores and loads happen in any order,
 * as those of a kernel's threads do, and a rank begins a round when all of the last are done. The safety property is
 * that no word is overwritten before it has been read; that no rank waits for ever is Spin's check of end states.
 *
 * BUFFERS=1 and PRESENCE=0 each remove something that the protocol needs, and must give an error. */
#ifndef BUFFERS
#define BUFFERS 2
#endif
#ifndef PRESENCE
#define PRESENCE 1
#endif

#define RANKS 3
#define ROUNDS 4
#define ALL ((1 << RANKS) - 1)

/* A slot has two words. The second is that of the second shot, or the presence word. */
#define WORD(to, from, word) mailbox[(((round % BUFFERS) * RANKS + (to)) * RANKS + (from)) * 2 + (word)]
#define UNREAD(to, from, word) unread[(((round % BUFFERS) * RANKS + (to)) * RANKS + (from)) * 2 + (word)]
#define BIT(rank, word) (1 << ((word) * RANKS + (rank)))

mtype = {one_shot, two_shots, broadcast, gather};

byte mailbox[BUFFERS * RANKS * RANKS * 2];
bool unread[BUFFERS * RANKS * RANKS * 2];
mtype kind[ROUNDS + 1]; /* chosen by the first rank that gets there */

/* The second shot's stores carry sums, so they wait for the first shot's loads. */
#define STORE(to, word) \
    d_step { (stores & BIT(to, word)) && !(word && kind[round] == two_shots && (loads & ALL)) -> \
             assert(!UNREAD(to, _pid, word)); \
             WORD(to, _pid, word) = round; UNREAD(to, _pid, word) = true; stores = stores & ~BIT(to, word) }

#define LOAD(from, word) \
    d_step { (loads & BIT(from, word)) && WORD(_pid, from, word) == round -> \
             UNREAD(_pid, from, word) = false; loads = loads & ~BIT(from, word) }

active [RANKS] proctype rank() {
    byte round, stores, loads, others = ALL & ~(1 << _pid);
    do
    :: atomic {
           !stores && !loads && round < ROUNDS ->
           round++;
           if
           :: !kind[round] -> kind[round] = one_shot
           :: !kind[round] -> kind[round] = two_shots
           :: !kind[round] -> kind[round] = broadcast
           :: !kind[round] -> kind[round] = gather
           :: else
           fi;
           if
           :: kind[round] == broadcast -> stores = (_pid -> 0 : others); loads = (_pid -> 1 : 0)
           :: kind[round] == gather -> stores = (_pid -> 1 : 0); loads = (_pid -> 0 : others)
           :: else -> stores = others; loads = others
           fi;
           if
           :: kind[round] == two_shots || (kind[round] != one_shot && PRESENCE) ->
              stores = stores | others << RANKS; loads = loads | others << RANKS
           :: else
           fi
       }
    :: STORE(0, 0) :: STORE(1, 0) :: STORE(2, 0) :: STORE(0, 1) :: STORE(1, 1) :: STORE(2, 1)
    :: LOAD(0, 0) :: LOAD(1, 0) :: LOAD(2, 0) :: LOAD(0, 1) :: LOAD(1, 1) :: LOAD(2, 1)
    :: !stores && !loads && round == ROUNDS -> break
    od
}
