# ruff: noqa: RUF001, SIM905
"""Words that show what a sentence is for, in the languages that we have lists for.

In each list an underscore joins two words, and a word of an unspaced script is a pattern. A
language without lists is still judged by its punctuation, and by how rare its words are in the
session.
"""

import re
from itertools import pairwise

from coordinator.kept.sentences import has_unspaced


class Cue:
    def __init__(self, words: str) -> None:
        unspaced = [word for word in words.split() if has_unspaced(word)]
        self.terms = frozenset(words.casefold().split()).difference(unspaced)
        self.inside = re.compile("|".join(unspaced) or "$^")


def count(sentence: str, terms: list[str]) -> dict[Cue, int]:
    """How many words of each list the sentence has."""
    found = {*terms, *map("_".join, pairwise(terms))}
    counts = {cue: len(cue.terms & found) for cue in _CUES}
    for cue in _CUES if has_unspaced(sentence) else ():
        counts[cue] += len(cue.inside.findall(sentence))
    return counts


CORRECTION = Cue("""
    actually instead correction wrong mistake mistaken meant no_longer anymore any_more after_all
    turns_out turned_out changed switched swapped moved rescheduled postponed cancelled canceled
    scratch scrap forget_the forget_that disregard ignore never_mind make_that rather update
    en_realidad corrijo corrección ya_no cambió cambiado equivoqué en_vez en_lugar
    na_verdade afinal mudou corrigindo em_vez en_fait finalement plutôt changé trompé au_lieu
    eigentlich doch statt stattdessen korrektur geändert verschoben nicht_mehr
    anzi invece cambiato sbagliato aslında yerine değişti yanlış
    самом_деле вместо ошибся ошиблась перенесли поправка больше_не
    بدلا تصحيح الواقع تغير दरअसल असल बजाय बदल गलत
    其实 其實 改成 改到 改为 更正 不对 说错 不再 実は 訂正 変更 ではなく じゃなく やっぱり 間違
    사실 아니라 변경 정정 바뀌 대신 เปลี่ยน ที่จริง แก้ไข
""")

INSTRUCTION = Cue("""
    always never please must don't do_not avoid remember only should make_sure from_now ensure
    answer answers reply replies respond explain to_me
    prefer call_me have_to need_to needs_to not_allowed note_that important deadline cannot
    siempre nunca favor recuerda debe debes evita sempre lembre deve evite
    toujours jamais plaît dois doit faut évite souviens immer nie niemals bitte muss musst merke
    mai ricorda devi asla lütfen daima unutma всегда никогда пожалуйста запомни нельзя должен
    دائما دائمًا أبدا أبدًا تذكر يجب فضلك हमेशा कभी कृपया याद मत
    请 請 不要 必须 必須 记住 一定 务必 总是 不能 必ず ください ないで 覚えて 常に
    항상 절대 반드시 주세요 마세요 기억 กรุณา ห้าม ต้อง เสมอ อย่า(?!ง)
""")

OWN = Cue("""
    my our mine mi mis nuestro nuestra meu minha nosso nossa mon ma mes notre nos
    mein meine meinem meinen meiner unser unsere mio mia nostro nostra benim bizim
    мой моя моё мои моего моей наш наша наши меня عندي لدي मेरा मेरी मेरे हमारा हमारी
    我的 我们的 我家 私の 僕の うちの 우리 저희 ของฉัน ของผม
""")

SELF = Cue("""
    i i'm i've i'll me we we're we've us yo soy tengo eu sou tenho je j'ai suis nous ich wir mir
    io sono ho ben biz я мы мне أنا نحن मैं मुझे हम 我 私 僕 저는 나는 제가 ฉัน ผม
""")

LISTENER = Cue("""
    you your you're you've you'll yours ya u tú te ti você tu toi ton vous du dir dich dein deine
    sen ты тебя тебе вы أنت आप तुम 你 您 あなた 당신 คุณ
""")

PLEASANTRY = Cue("""
    thanks thank hey hi hello bye goodbye wow woah whoa yeah yep yup yes ok okay sure haha lol
    congrats congratulations cool nice great awesome amazing wonderful fantastic incredible lovely
    beautiful gorgeous cute sweet fun good glad happy excited exciting thrilled stoked proud lucky
    grateful thankful blessed love loved loving enjoy enjoyed enjoying appreciate hope hoping
    feel feels feeling felt sounds looks seems totally definitely absolutely really super so_much
    such so truly can't_wait forward inspiring inspired inspires inspiration motivated motivation
    motivates passion passionate joy happiness peace peaceful calm calming relaxing rewarding
    fulfilling special support supportive encouragement journey dream dreams life moments memories
    means agree tough hard worth luck blast best better interesting
    gracias hola adiós genial vale jaja encanta alegro increíble bonito bien qué
    obrigado obrigada olá legal ótimo adoro merci salut bonjour génial sympa adore chouette
    danke hallo tschüss toll schön klasse prima freut gut grazie ciao bello bellissimo
    teşekkürler merhaba harika güzel спасибо привет пока здорово отлично классно круто рад рада
    شكرا شكرًا مرحبا رائع جميل धन्यवाद शुक्रिया नमस्ते बढ़िया अच्छा वाह
    谢谢 謝謝 你好 哈哈 太好 真好 不错 开心 再见 好的 真棒 ありがとう こんにちは すごい いいね 楽し
    嬉し ですね 고마 감사 안녕 좋네 좋아 대박 ㅋㅋ ขอบคุณ สวัสดี ดีจัง สนุก
""")

QUANTITY = Cue("""
    three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen twenty
    thirty forty fifty hundred thousand dozen second third fourth fifth tomorrow tonight noon
    monday tuesday wednesday thursday friday saturday sunday january february april june july
    august september october november december
    mañana amanhã demain morgen domani yarın завтра غدا 明天 明日 내일 พรุ่งนี้
""")
"""Numbers and dates that are written out."""

_CUES = (CORRECTION, INSTRUCTION, OWN, SELF, LISTENER, PLEASANTRY, QUANTITY)

POINTS_BACK = frozenset(
    """
    it it's its that that's he he's she she's they they're his her their make
    eso él ella isso ele ela c'est il elle er sie das это он она
    """.split()
)
"""A sentence that opens with one of these needs the one before it."""

COMMON = frozenset(
    """
    a about after again ago all almost along already also am an and another any anything are around
    as at away back be because been before being between big bit both bring brings but by came can
    can't check come comes coming could couple day days did didn't different do does doesn't doing
    done down during each else enough even ever every everyone everything experience far few find
    finding first for found from get gets getting give gives giving go goes going gonna got gotta
    had has have having he help helped helpful helping helps her here here's him his how huge i'd if
    in into is isn't it it'll it's its just keep keeping keeps kind kinda know last lately let let's
    little long look looking lot lots made make makes making many matter maybe might more most much
    need new next no not nothing now of off oh on once one ones or other others out over own people
    photo pic picture place pretty put quite recently right said same say see seeing seen share
    sharing she show side since small some someone something sometimes soon start started stay
    still stuff take takes taking talk talked talking tell than that that's the their them then
    there there's these they they're thing things think thinking this those though thought through
    time times to today together too took tried try trying up us use very wait wanna want wanted was
    way ways week well went were what what's when where which while who whole why will with without
    work working world would year years yesterday yet like
    able anyway believe busy care chance change changes chat chatted chatting community connect
    create decided difference event fan favorite favourite folks friend friends future goal goals
    guess happened happening hear heard idea ideas imagine impact learn learned learning lives
    mean meet mind myself news part person plans positive power powerful push ready real remind
    reminds sense shows sorry spend spending step stories story strength strong top understand
    watch watching weekend whatever whenever wish
    """.split()
).union(*(cue.terms for cue in (CORRECTION, INSTRUCTION, OWN, SELF, LISTENER, PLEASANTRY)))
"""Words that say little of a sentence's subject, however seldom a short session has used them."""
