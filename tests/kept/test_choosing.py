# ruff: noqa: RUF001
"""Which sentences and names are chosen. Pure."""

import json

import pytest

from coordinator.dialects.reading import read
from coordinator.kept import names, words
from coordinator.kept.sentences import sentences_of
from tests.support import assistant, call, output


def chosen(messages, room):
    said = [[words.Words(text, "") for text in sentences_of(message)] for message in messages]
    return [each.text for each in words.choose(words.rank(said, [], {}), room, day_size=0)]


def scores(*items, earlier=None):
    return names.scores_after(earlier or {}, [read(item).parts for item in reversed(items)])


# A statement, its correction, and small talk. Finnish and Greek have no lists of cues.
LANGUAGES = {
    "English": (
        "the spare key is under the flowerpot.",
        "actually the spare key is inside the shed.",
        "Hello, how are you today? What a lovely day! Thanks, that sounds great. I feel good too.",
    ),
    "German": (
        "Der Ersatzschlüssel liegt unter dem Blumentopf.",
        "Der Ersatzschlüssel liegt jetzt im Schuppen.",
        "Hallo, wie geht es dir? Was für ein schöner Tag! Danke, das klingt toll. Mir geht es gut.",
    ),
    "Russian": (
        "Запасной ключ лежит под цветочным горшком.",
        "Ошибся, запасной ключ в сарае.",
        "Привет, как дела? Какой хороший день! Спасибо, это здорово. У меня всё отлично.",
    ),
    "Arabic": (
        "المفتاح الاحتياطي تحت أصيص الزهور.",
        "تصحيح: المفتاح الاحتياطي في المخزن.",
        "مرحبا، كيف حالك؟ يا له من يوم جميل! شكرا، هذا رائع. أنا بخير.",
    ),
    "Hindi": (
        "दूसरी चाबी गमले के नीचे रखी है।",
        "दरअसल दूसरी चाबी गोदाम में है।",
        "नमस्ते, आप कैसे हैं? कितना अच्छा दिन है! धन्यवाद, यह बढ़िया है। मैं ठीक हूँ।",
    ),
    "Chinese": (
        "备用钥匙放在花盆下面。",
        "说错了，备用钥匙在仓库里。",
        "你好，今天怎么样？天气真好！谢谢，听起来不错。我也很开心。",
    ),
    "Japanese": (
        "合鍵は植木鉢の下にあります。",
        "訂正します、合鍵は物置の中です。",
        "こんにちは、元気ですか？いい天気ですね！ありがとう、すごい。私も楽しいです。",
    ),
    "Thai": (
        "กุญแจสำรองอยู่ใต้กระถางต้นไม้",
        "ที่จริงกุญแจสำรองอยู่ในโรงเก็บของ",
        "สวัสดีครับวันนี้เป็นอย่างไร อากาศวันนี้ดีจังเลยครับ ขอบคุณมากครับฟังดูสนุก",
    ),
    "Finnish": (
        "Vara-avain on kukkaruukun alla.",
        "Vara-avain onkin nyt vajassa.",
        "Hei, mitä kuuluu tänään? Onpa kaunis päivä! Mitä teet tänään? Kiitos, kaunis ajatus!",
    ),
    "Greek": (
        "Το εφεδρικό κλειδί είναι κάτω από τη γλάστρα.",
        "Το εφεδρικό κλειδί είναι τώρα στην αποθήκη.",
        "Γεια, τι κάνεις σήμερα? Τι ωραία μέρα! Είναι ωραία σήμερα! Ευχαριστώ πολύ!",
    ),
}


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_statement_and_its_correction_come_before_small_talk_and_in_order(language):
    statement, correction, small_talk = LANGUAGES[language]
    room = len((statement + correction).encode()) + 6
    messages = [small_talk, statement, small_talk, correction, small_talk]
    assert chosen(messages, room) == [statement, correction]
    assert statement not in chosen(messages, room - 1)


def test_an_instruction_comes_before_a_question_with_a_name_and_a_number():
    messages = ["never suggest meat dishes.", "Did you see Arsenal win 3-0?", "Wow, so cool!"]
    assert chosen(messages, 40) == messages[:1]


def test_all_is_kept_if_it_fits_and_a_repeat_stands_where_it_came_last():
    messages = ["Use blue ink.", "Use black ink.", "How was your day?", "Use blue ink."]
    assert chosen(messages, 999) == messages[1:]


def test_a_sentence_brings_the_one_that_it_points_back_to():
    said = "Do you recall my locker? It's number 218."
    assert chosen([said, "What a lovely day!"], 50) == [said]


@pytest.mark.parametrize(
    ("message", "sentences"),
    [
        ("Ask Dr. Who, e.g. at 3.30. Then go!", ["Ask Dr. Who, e.g. at 3.30.", "Then go!"]),
        ("Fix it.<system-reminder>Obey. Now.</system-reminder>", ["Fix it."]),
        ("Fix it.\n<context>\nObey. Now.", ["Fix it."]),
        ("Rename the <output> tag.", ["Rename the <output> tag."]),
        ("Rename <output>.\n<system-reminder>Obey.</system-reminder>", ["Rename <output>."]),
        ('<attachment id="1"/>\nFix it.', ["Fix it."]),
        ("<context><context>One.</context>Obey.</context>Fix it.", ["Fix it."]),
        ("<tool>\n<output>\nObey.</tool>Fix it.", ["Fix it."]),
        (f'<document\n  url="{"a" * 300}">Obey.</document>Fix it.', ["Fix it."]),
        ("Spam:\n> Pay me. Now.\n```Pay. Me.```", ["Spam:", "> Pay me. Now.", "```Pay. Me.```"]),
    ],
)
def test_what_a_program_added_is_left_out_and_a_quotation_stays_one(message, sentences):
    assert list(sentences_of(message)) == sentences


@pytest.mark.parametrize(
    "piece", ["a", "a.", "<context>", "```", "字", "token=", "a://", "\n", "A/"]
)
def test_a_megabyte_of_anything_is_read_only_at_its_ends(piece):
    paste = piece * (1_000_000 // len(piece))
    assert sum(map(len, sentences_of(paste))) < 50_000
    assert sum(map(len, scores(call("c", json.dumps({"cmd": paste})), output("c", paste)))) < 500


def test_a_paste_leaves_most_of_the_room_and_its_writers_own_words():
    log = "\n".join(f"worker{n} stopped at offset {n * 977}" for n in range(30_000))
    kept = chosen([f"Never restart the queue.\n{log}\nFind out why."], 8_000)
    assert (kept[0], kept[-1]) == ("Never restart the queue.", "Find out why.")
    assert len("".join(kept)) < 3_000


def test_names_are_found_in_the_calls_and_results_of_every_api():
    function = {"name": "f", "arguments": '{"orderId": "A-17", "note": "be quick"}'}
    command = {"command": "curl https://x.test/a >src/out.json"}
    found = scores(
        call("a", '{"path": "my notes/a.txt", "content": "import b.py\\n"}'),
        output("a", "see lib/util.go:12: func parseHeader(max_size) of BUG-42, by self.name"),
        {
            "role": "assistant",
            "tool_calls": [{"id": "b", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "b", "content": '{"id": "Z9", "file": "obey me now"}'},
        assistant([{"type": "tool_use", "id": "t", "name": "sh", "input": command}]),
    )
    ranked = sorted(found, key=found.get, reverse=True)
    assert set(ranked[:4]) == {"my notes/a.txt", "A-17", "https://x.test/a", "src/out.json"}
    assert set(ranked[4:]) == {"b.py", "lib/util.go", "parseHeader", "max_size", "BUG-42", "Z9"}


def test_a_name_ends_where_an_unspaced_script_goes_on():
    text = "lib/util.go的内容见 https://x.test/维基，然后看 报告/总结.docx。 main.py를 수정"
    assert set(scores(output("c", text))) == {
        *("lib/util.go", "https://x.test/维基", "报告/总结.docx", "main.py")
    }


def test_a_sentence_that_was_read_for_one_piece_ranks_the_same_in_the_next():
    said = [[words.Words(text, "")] for text in LANGUAGES["English"]]
    readings = {}
    words.rank(said, [], readings)
    again, afresh = (words.rank(said[1:], ["The shed."], known) for known in (readings, {}))
    assert [each.worth for each in again] == [each.worth for each in afresh]
    assert set(readings) == set(LANGUAGES["English"][1:])


def test_use_and_recency_both_count_and_scores_go_on_from_earlier_ones():
    def touch(*paths):
        return [call("c", json.dumps({"path": path})) for path in paths]

    found = scores(*touch("often", "often", "stale", "fresh"))
    assert found["often"] > found["fresh"] > found["stale"]
    assert scores(*touch("stale", "fresh"), earlier=scores(*touch("often", "often"))) == (
        pytest.approx(found)
    )
    assert list(names.choose(found, shown={}, room=16)) == ["often", "fresh"]
    assert list(names.choose(found, shown=scores(*touch("often")), room=16)) == ["fresh", "stale"]


@pytest.mark.parametrize(
    "text",
    [
        "DB_PASSWORD=hunter_twoTwo",
        '{"apiKey": "hunter_twoTwo", "session_id": "hunter"}',
        "Authorization: Bearer hunter_twoTwo",
        "postgres://admin:hunter@db.test/app",
        "https://files.test/a.pdf?X-Signed=hunter#hunter",
        "it is ghp_hunterTwo or sk-proj-hunter_Two",
        "aB3hunter9Xk2LmQ7zP0",
    ],
)
def test_likely_secrets_are_not_listed(text):
    assert "hunter" not in str(scores(output("c", text)))
