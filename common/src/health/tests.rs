use super::*;

const START: Ticks = seconds(1000);
const ANN: ClientId = 1;
const BOB: ClientId = 2;

fn failed(clients: &[ClientId]) -> Health {
    let mut health = Health::default();
    clients.iter().for_each(|&client| health.fail(Handshake::REFUSED, 1, client, START));
    health
}

fn dead() -> Health {
    failed(&[ANN, BOB, ANN])
}

fn verdict(suspect: &Health, others: &[Health], now: Ticks) -> bool {
    let mut survey = Survey::about(suspect);
    others.iter().for_each(|other| survey.count(Some(other), now));
    survey.verdict()
}

#[test]
fn only_three_failures_in_a_row_count() {
    let mut health = failed(&[ANN, BOB]);
    assert!(!health.keeps_failing(ANN));
    health.succeed(0, START);
    health.fail(Handshake::TIMEOUT, 2, ANN, START);
    assert!(!health.keeps_failing(ANN));
    health.fail(Handshake::TIMEOUT, 1, ANN, START);
    assert!(health.keeps_failing(ANN) && !health.keeps_failing(BOB));
    health.fail(Handshake::TIMEOUT, 1, BOB, START);
    assert!(health.keeps_failing(ANN) && health.keeps_failing(BOB) && health.keeps_failing(3));
}

#[test]
fn trials_come_after_five_seconds_and_then_less_often() {
    for start in [START, Ticks::MAX - seconds(20)] {
        let mut health = Health::default();
        health.fail(Handshake::REFUSED, 3, ANN, start);
        let trials = (0..seconds(100)).filter(|&after| health.take_trial(ANN, start.wrapping_add(after)));
        let trials: Vec<_> = trials.map(|after| (after + 10) / seconds(1)).collect();
        assert_eq!(trials, [5, 15, 35, 65, 96]);
    }
}

#[test]
fn a_denied_client_does_not_use_up_the_others_trial() {
    let (mut health, due) = (dead(), START + seconds(6));
    assert!(health.take_trial(ANN, due) && !health.take_trial(ANN, due));
    health.fail(Handshake::TIMEOUT, 1, ANN, due);
    assert!(health.take_trial(BOB, due + seconds(3)) && !health.take_trial(3, due + seconds(3)));
}

#[test]
fn at_most_half_are_ejected() {
    let (out, well) = (Health { verdict: 1, ..dead() }, Health::default());
    assert!(verdict(&dead(), &[well], START));
    assert!(verdict(&dead(), &[dead(), well], START));
    assert!(!verdict(&dead(), &[out, well], START));
    assert!(verdict(&dead(), &[out, well, well], START));
    assert!(!verdict(&dead(), &[], START));
}

#[test]
fn none_is_ejected_when_all_fail_nor_when_that_ends() {
    assert!(!verdict(&dead(), &[dead(), dead()], START));
    let (mut suspect, mut recovered, now) = (dead(), dead(), START + 10);
    recovered.succeed(0, now);
    assert!(!verdict(&suspect, &[recovered], now));
    suspect.fail(Handshake::REFUSED, 1, ANN, now + 1);
    assert!(verdict(&suspect, &[recovered], now + 1));
}

#[test]
fn a_client_that_every_backend_denies_saves_no_dead_one() {
    let denies = failed(&[ANN; 3]);
    assert!(verdict(&dead(), &[denies], START));
    assert!(!verdict(&denies, &[denies], START));
}

#[test]
fn a_backend_that_answers_late_gets_more_time() {
    let (mut health, waited) = (Health::default(), seconds(2));
    assert!(health.is_overdue(seconds(1) - 1, START) && !health.is_overdue(seconds(1) / 2, START));
    health.succeed(waited, START);
    assert!(!health.is_overdue(waited, START) && health.is_overdue(seconds(3), START));
    assert!(health.is_overdue(waited, START + seconds(31)));
    health.succeed(1, START);
    assert!(health.is_overdue(waited, START));
}

#[test]
fn silent_dsr_clients_were_refused_unless_one_connects() {
    let mut health = Health::default();
    (0..3).for_each(|_| health.expect_next_packet(ANN, START));
    assert_eq!((health.judge_silence(START + seconds(1)), health.load()), (0, 3));
    let mut answered = health;
    answered.succeed(0, START);
    assert_eq!([health.judge_silence(START + seconds(2)), answered.judge_silence(START + seconds(2))], [3, 0]);
    assert!(health.keeps_failing(ANN));
}
