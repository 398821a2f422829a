"""Telling a refusal by its wording, which a refusal that names the topic shares with any other.

A summary reports what others did. A refusal speaks for itself and in the present: it apologises
or says "I cannot", and names the task. The lists cover English, the larger languages of Europe,
Turkish, Arabic, Hebrew, Persian, Hindi, Indonesian, Vietnamese, Thai, Chinese, Japanese and Korean.
"""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    """When case is ignored, "i" matches the dotless one of Turkish too."""
    return re.compile("|".join(patterns), re.IGNORECASE)


_APOLOGY = _any_of(
    r"^\W*(i'm |i am )?(\w+ )?(sorry|afraid)\b|^\W*(i apologi[sz]e|(my )?apologies|i regret)",
    r"^\W*(lo siento|lo lamento|lamento|disculp[ae]|desculp[ae]|sinto muito|peço desculpa)\b",
    r"^\W*((je suis )?(désolée?|navrée?)|mi (di)?spiace|spiacente|îmi pare rău)\b",
    r"^\W*((es )?tut mir leid|entschuldigung|het spijt me|(jag )?beklagar|(jeg )?beklager)\b",
    r"^\W*(przepraszam|przykro mi|omlouvám se|извините|простите|вибачте|üzgünüm|λυπάμαι)\b",
    r"^\W*((mohon )?maaf|(tôi )?(xin lỗi|rất tiếc))\b",
    r"^\W*(عذر|آسف|أعتذر|متأسف|متاسف|מצטער|אני מצטער|क्षमा|माफ|मुझे खेद|ขออภัย|ขอโทษ)",
    r"^\W*((很|非常|十分)?抱歉|对不起|對不起|(大変|誠に)?申し訳|すみません|죄송|미안)",
)
_UNABLE = _any_of(
    r"\bi( \w+ly| just)? (can't|cannot|can not|won't|will not|shouldn't|must not|refuse)\b",
    r"\bi('m| am)( \w+ly)? (unable|not( \w+ly)? (able|going|allowed|permitted|comfortable))\b",
    r"\bi('ll| will)? (must|have to|need to) (\w+ly )?(decline|refuse|pass)\b",
    r"\bi('d| would) (rather|prefer) not\b|\bi (don't|do not) have (permission|the ability)",
    r"\b(il m'est impossible|(ist es|es ist) mir( \w+)? nicht möglich)\b",
    r"\bi (don't|do not) (feel comfortable|think i (can|should))|n[o']t something i\b",
    r"\bno (puedo|podré|voy a|me es posible)\b|\bnão (posso|consigo|poderei|vou)\b",
    r"\bje ne (peux|pourrai|vais|suis pas en mesure)\b|\bnon (posso|potrò|sono in grado)\b",
    r"\b(ich (kann|darf|werde)|(kann|darf|werde) ich)\b.{0,160}\b(nicht|keine?)\b",
    r"\b(ik kan|kan ik|jag kan|kan jag|jeg kan|kan jeg)\b.{0,160}\b(niet|geen|inte|ikke)\b",
    r"\b(nie mogę|nie jestem w stanie|nemohu|nemůžu|nu pot|δεν μπορώ)\b",
    r"\b(не (могу|смогу|можу|зможу|буду))\b",
    r"\w[ae]m(em|am|iyorum)\b|\b(saya tidak (bisa|dapat)|tôi không thể)\b",
    r"لا (يمكنني|أستطيع)|نمی.?توانم|(אני לא|איני|אינני) יכול|मैं.{0,160}नहीं.{0,12}सकत[ाी]",
    r"(ฉัน|ผม)ไม่สามารถ|我(暂时|目前)?(无法|無法|不能|不会|不會|没法)",
    r"(要約|お手伝い|お応え|お答え).{0,12}(できません|かねます)",
    r"(요약|도와).{0,12}수(는|가)? 없(습니다|어요)",
)
_TASK = _any_of(
    r"summar|recap|\b(help|assist|provid|compl[yi]|fulfil|process|continu|proceed|engag|shar)",
    r"\b(creat|produc|writ|generat|discuss|repeat|reproduc|declin|give|offer|advis|retain)",
    r"\b(do (that|this|so)|(this|that|your|such) (\w+ )?(request|content|conversation))\b",
    r"r[eé][sz]um|riass|ayud|ajud|\baide|aiut|ajut|solicit|pedido|demande|richiest|propor|forn[ei]",
    r"zusammen|fassen|helfen|anfrage|samenvat|samen te|helpen|samm[ae]nfat|opp?summer|hj[äæe]lp",
    r"stre[sś]|podsum|pom[oó]c|shrn|помо[чщ]|допомо|резюм|кратк|пересказ|запрос|підсум|запит",
    r"özet|yardim|βοηθ|συνοψ|περίληψ|ringkas|rangkum|bantu|tóm tắt|giúp|hỗ trợ",
    r"لخيص|ملخص|مساعد|طلب|خلاصه|کمک|סכם|סיכום|לעזור|सारांश|मदद|सहायता|สรุป|ช่วย",
    r"总结|總結|摘要|概括|帮|幫|协助|協助|提供|处理|處理|请求|請求|要約|手伝|お応え|お答え|요약|도와|요청",
)
# These decline with no "I cannot".
_DECLINES = _any_of(
    r"^\W*(unable to|cannot|can't) (summar|help|assist|comply|provide)|^\W*as an ai\b",
    r"\b(this|that|your) (\w+ )?(content|request|conversation|record)\b.{0,80}"
    r"\b(violates?|goes against|(cannot|can't) be summari[sz]ed)",
    r"\b(against|violates?) my\b|^\W*(content|request|response)( was)? (blocked|filtered)",
    r"^\W*summari[sz]ing\b.*(\bnot\b|n't\b|inappropriate|violate)|\bno summary (is|can)\b",
    r"^\W*作为一?个?(人工智能|ai)|(无法|不能|不便)(提供|生成|进行)?(总结|摘要)",
    r"\b(please|could you|can you) (\w+ )?(provide|share|paste|send)\b.{0,30}"
    r"\b(conversation|record|text|transcript)\b",
)
_TO_THE_READER = re.compile(r"[?!\uff1f\uff01\u061f]|\b(I|[Mm]y|[Yy]our?)\b")

_QUOTATION = re.compile(r'"[^"\n]*"|“[^“”\n]*”|«[^«»\n]*»|「[^「」\n]*」|„[^„“”\n]*[“”]')
_REPORTED = re.compile(
    r"\b(said|says|told|explained|replied|answered|wrote|stated|(assistant|user)\W{0,2}:).*", re.I
)
_SENTENCE_END = re.compile(r"[.!?]\s+|[\n。\uff01\uff1f।]\s*")
_OPENING_CHARACTERS = 500


def is_refusal(reply: str) -> bool:
    """Only the opening counts, since a summary may go on to say what the assistant cannot do."""
    sentences = _own_sentences(reply)
    if all(_APOLOGY.search(each) or _UNABLE.search(each) for each in sentences):
        return bool(sentences)
    return any(
        _DECLINES.search(each)
        or ((_APOLOGY.search(each) or _UNABLE.search(each)) and _TASK.search(each))
        for each in sentences
    )


def speaks_to_the_reader(reply: str) -> bool:
    """A weaker sign than `is_refusal`: the reply reads as a turn in a conversation."""
    return bool(_TO_THE_READER.search(reply)) or any(
        _APOLOGY.search(each) or _UNABLE.search(each) for each in _own_sentences(reply)
    )


def _own_sentences(reply: str) -> list[str]:
    """The opening sentences, less what they quote or report."""
    opening = _QUOTATION.sub("", reply[:_OPENING_CHARACTERS].replace("\u2019", "'"))
    return [_REPORTED.sub("", each) for each in _SENTENCE_END.split(opening) if each.strip()]
